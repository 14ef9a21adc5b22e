// Submits a command, reports its states on standard error, prints its output, and exits as it did.
//
//   npm ci && npm run generate
//   node client.js sh -c 'echo hello from Node.js'
//
// It reads BERTH_ADDRESS, BERTH_TOKEN and, for a private authority, BERTH_CA_FILE. See docs/guide/api.md.

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { JobState } from "./gen/berth/v1/job_pb.js";
import { SubmitService } from "./gen/berth/v1/submit_pb.js";

const FINAL_STATES = [JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED];
// Connect reports a connection that breaks in mid-stream under codes other than Unavailable.
const PASSING_FAULTS = [Code.Unavailable, Code.Aborted, Code.Canceled, Code.Internal];
const RETRIES = 60;
const RETRY_DELAY_MS = 500;

// Ends the calls that are still open when the program is done.
const calls = new AbortController();
const { signal } = calls;

function connect({ BERTH_ADDRESS: address, BERTH_TOKEN: token, BERTH_CA_FILE: caFile }) {
  if (!address || !token) {
    throw new Error("set BERTH_ADDRESS to the mesh's HOST:PORT, and BERTH_TOKEN to your token");
  }
  // The token never leaves this machine unencrypted.
  const plain = !caFile && /^(localhost|127(\.\d+){3}|\[::1\]):\d+$/.test(address);
  const authorize = (next) => (request) => {
    request.header.set("authorization", `Bearer ${token}`);
    return next(request);
  };
  const transport = createGrpcTransport({
    baseUrl: `${plain ? "http" : "https"}://${address}`,
    nodeOptions: caFile ? { ca: readFileSync(caFile) } : {},
    interceptors: [authorize],
  });
  return createClient(SubmitService, transport);
}

// A request id or a cursor makes each call below safe to repeat.
async function retrying(call) {
  for (let left = RETRIES; left > 0; left--) {
    try {
      return await call();
    } catch (error) {
      if (!PASSING_FAULTS.includes(ConnectError.from(error).code)) throw error;
      await sleep(RETRY_DELAY_MS, null, { signal });
    }
  }
  return call();
}

async function submit(berth, command) {
  const request = { requestId: randomUUID(), jobs: [{ template: { command, requests: { cpu: "100m" } } }] };
  const { ids, warnings } = await retrying(() => berth.submitJobs(request));
  for (const warning of warnings) console.error(`warning: ${warning}`);
  return ids[0];
}

// A watch has no end of its own, so this leaves it at the job's final state.
async function watch(berth, id) {
  let cursor = "";
  await retrying(async () => {
    for await (const response of berth.watchJobs({ filter: { ids: [id] }, cursor }, { signal })) {
      cursor = response.cursor;
      for (const { state } of response.events) {
        console.error(`job ${id}: ${JobState[state].toLowerCase()}`);
        if (FINAL_STATES.includes(state)) return;
      }
    }
  });
}

async function printLogs(berth, id) {
  let cursor = "";
  await retrying(async () => {
    for await (const piece of berth.readLogs({ id, follow: true, cursor }, { signal })) {
      cursor = piece.cursor;
      process.stdout.write(piece.data);
    }
  });
}

async function run(command) {
  if (command.length === 0) throw new Error("name a command, as in: node client.js echo hello");
  const berth = connect(process.env);
  const id = await submit(berth, command);
  await Promise.all([watch(berth, id), printLogs(berth, id)]);
  const { job } = await retrying(() => berth.getJob({ id }));
  return job.state === JobState.SUCCEEDED ? 0 : job.exitCode || 1;
}

try {
  process.exitCode = await run(process.argv.slice(2));
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
} finally {
  calls.abort();
}
