// Makes runs with the protocol's own client. Each line in is a page and its run; each line out is the page afterwards.
const { HttpAgent } = require("@ag-ui/client");
const { createInterface } = require("node:readline");

let warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));

async function run({ url, token, thread, messages, state, interrupts, parameters, abortAt }) {
  const headers = { Authorization: `Bearer ${token}` };
  const agent = new HttpAgent({ url, threadId: thread, headers, initialMessages: messages, initialState: state });
  agent.pendingInterrupts = interrupts;
  const events = [];
  warnings = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === abortAt) agent.abortRun();
  };
  await agent.runAgent(parameters, { onEvent }).catch((error) => warnings.push(String(error)));
  return { events, warnings, messages: agent.messages, state: agent.state, interrupts: agent.pendingInterrupts };
}

createInterface({ input: process.stdin }).on("line", async (line) => {
  console.log(JSON.stringify(await run(JSON.parse(line))));
});
