// Turns the inputs of actions/cache into `repro cache restore` and `repro cache save`.

import { spawnSync } from "node:child_process";

import { Fault, annotate, flag, input, lines, say, set } from "./runner.mjs";

const BAD_INPUT = 2;

/**
 * What `repro cache --json` prints.
 * @typedef {object} Answer
 * @property {string} [message]
 * @property {string | null} [matched_key]
 * @property {{message: string, exit_code: number}} [error]
 */

/**
 * Bad input is a fault. Trouble with the machine or the server is a warning, and gives an empty answer.
 * @param {"restore" | "save"} command
 * @param {string} key
 * @param {string[]} options
 * @returns {Answer}
 */
function repro(command, key, options) {
  const paths = lines("path").filter((line) => !line.startsWith("#"));
  if (!key || paths.length === 0) {
    throw new Fault(`the input \`${key ? "path" : "key"}\` is required`);
  }
  if (process.platform !== "linux") {
    annotate("warning", `nothing is ${command}d, since repro runs only on Linux`);
    return {};
  }
  if (!process.env.REPRO_REMOTE) {
    annotate("warning", "REPRO_REMOTE is not set, so only this runner's own store is used");
  }
  const ended = spawnSync("repro", ["cache", command, "--json", `--key=${key}`, ...options, "--", ...paths], {
    cwd: process.env.GITHUB_WORKSPACE,
    encoding: "utf8",
    maxBuffer: Infinity,
  });
  if (ended.error) {
    throw new Fault(`cannot start repro (${ended.error.message}): run the \`setup\` action first`);
  }
  for (const line of ended.stderr.split("\n").filter(Boolean)) {
    if (line.startsWith("warning: ")) {
      annotate("warning", line.slice("warning: ".length));
    } else if (!line.startsWith("error: ")) {
      say(line);
    }
  }
  const answer = parse(ended.stdout) ?? {
    error: { message: `repro ended with ${ended.signal ?? ended.status}: ${ended.stderr}`, exit_code: 0 },
  };
  if (answer.error?.exit_code === BAD_INPUT) {
    throw new Fault(answer.error.message);
  } else if (answer.error) {
    annotate("warning", `nothing is ${command}d: ${answer.error.message}`);
  } else if (answer.message) {
    say(answer.message);
  }
  return answer;
}

/**
 * @param {string} text
 * @returns {Answer | undefined}
 */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** @returns {void} */
export function restore() {
  const [key, mustHit] = [input("key"), flag("fail-on-cache-miss")];
  const options = lines("restore-keys").map((start) => `--restore-key=${start}`);
  const matched = repro("restore", key, flag("lookup-only") ? [...options, "--lookup-only"] : options).matched_key;
  // The runner works the inputs out again for the post step, when the files that the key hashes may have changed.
  set("GITHUB_STATE", "KEY", key);
  set("GITHUB_STATE", "IS_HIT", String(matched === key));
  set("GITHUB_OUTPUT", "cache-primary-key", key);
  if (matched) {
    set("GITHUB_OUTPUT", "cache-matched-key", matched);
    set("GITHUB_OUTPUT", "cache-hit", String(matched === key));
  } else if (mustHit) {
    throw new Fault(`\`fail-on-cache-miss\` is set, and \`${key}\` has no entry`);
  }
}

/**
 * @param {string} key
 * @returns {void}
 */
export function save(key) {
  repro("save", key, []);
}
