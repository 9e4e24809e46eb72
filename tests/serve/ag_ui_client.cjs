// Makes runs with the protocol's own client. Each line in is a page and its run; each line out is the page afterwards.
const { HttpAgent } = require("@ag-ui/client");
const { readFileSync } = require("node:fs");
const { createInterface } = require("node:readline");

const manual = readFileSync(`${__dirname}/../../docs/ag-ui.md`, "utf8");
const StoppableAgent = eval(`(${manual.match(/^class StoppableAgent.*?^}/ms)[0]})`);

let warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));

async function run({ url, token, thread, messages, state, interrupts, parameters, abortAt, stopAt }) {
  const headers = { Authorization: `Bearer ${token}` };
  const Agent = stopAt ? StoppableAgent : HttpAgent;
  const agent = new Agent({ url, threadId: thread, headers, initialMessages: messages, initialState: state });
  agent.pendingInterrupts = interrupts;
  const events = [];
  warnings = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === (abortAt ?? stopAt)) agent.abortRun();
  };
  await agent.runAgent(parameters, { onEvent }).catch((error) => warnings.push(String(error)));
  return { events, warnings, messages: agent.messages, state: agent.state, interrupts: agent.pendingInterrupts };
}

createInterface({ input: process.stdin }).on("line", async (line) => {
  console.log(JSON.stringify(await run(JSON.parse(line))));
});
