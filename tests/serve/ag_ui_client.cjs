// Has a conversation through the protocol's own client, and prints what that client made of each run.
const { HttpAgent } = require("@ag-ui/client");

async function main(url, token) {
  const agent = new HttpAgent({ url, threadId: "s", headers: { Authorization: `Bearer ${token}` } });
  const endings = [];
  let interrupts = [];
  const subscriber = {
    onRunFinishedEvent({ event }) {
      interrupts = event.outcome.interrupts;
      endings.push(event.outcome.type);
    },
    onRunErrorEvent: ({ event }) => void endings.push(event.code),
  };
  const run = (options = {}) => agent.runAgent(options, subscriber);
  const say = (content) => (agent.addMessage({ id: content, role: "user", content }), run());
  const resume = (...answers) => run({ resume: answers.map((it, n) => ({ interruptId: interrupts[n].id, ...it })) });

  await say("hello");
  await run();
  await say("twice");
  await resume({ status: "resolved", payload: { approved: true, editedArgs: { amount: 9 } } }, { status: "cancelled" });
  await say("ask");
  await resume({ status: "resolved", payload: { text: "The red one" } });
  await say("a secret");
  await say("forbidden");
  await say("fail");
  console.log(JSON.stringify({ endings, messages: agent.messages }));
}

main(...process.argv.slice(2));
