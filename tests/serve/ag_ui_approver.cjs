// Sends one message through the protocol's own client, approves with other arguments, and repeats the run.
const { HttpAgent } = require("@ag-ui/client");

async function main(url, token, content, edit) {
  const agent = new HttpAgent({ url, threadId: "s", headers: { Authorization: `Bearer ${token}` } });
  const endings = [];
  const subscriber = {
    onRunFinishedEvent: ({ event }) => void endings.push(event.outcome.type),
    onRunErrorEvent: ({ event }) => void endings.push(event.code),
  };
  agent.addMessage({ id: "1", role: "user", content });
  await agent.runAgent({}, subscriber);
  const interrupts = agent.pendingInterrupts;
  const payload = { approved: true, editedArgs: JSON.parse(edit) };
  const resume = interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload }));
  await agent.runAgent({ resume }, subscriber);
  await agent.runAgent({}, subscriber);
  console.log(JSON.stringify({ endings, interrupts, messages: agent.messages }));
}

main(...process.argv.slice(2));
