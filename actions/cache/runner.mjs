// Speaks to GitHub's runner. An action runs straight from its repository, so this depends on no package.

import { randomUUID } from "node:crypto";
import { appendFileSync } from "node:fs";

/** A fault whose message is all that the user needs. */
export class Fault extends Error {}

/**
 * @param {string} name
 * @returns {string}
 */
export function input(name) {
  return (process.env[`INPUT_${name.toUpperCase()}`] ?? "").trim();
}

/**
 * @param {string} name
 * @returns {string[]}
 */
export function lines(name) {
  return input(name)
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

/**
 * @param {string} name
 * @returns {boolean}
 */
export function flag(name) {
  const word = input(name).toLowerCase();
  if (!["", "true", "false"].includes(word)) {
    throw new Fault(`the input \`${name}\` must be true or false`);
  }
  return word === "true";
}

/**
 * Sets an output, or a value that the post step gets as `STATE_name`.
 * @param {"GITHUB_OUTPUT" | "GITHUB_STATE"} file
 * @param {string} name
 * @param {string} value
 * @returns {void}
 */
export function set(file, name, value) {
  const [path, end] = [process.env[file], randomUUID()];
  if (!path) {
    throw new Fault(`${file} is not set: this is an action, and only a runner can start it`);
  }
  appendFileSync(path, `${name}<<${end}\n${value}\n${end}\n`);
}

/**
 * @param {"warning" | "error"} level
 * @param {string} text
 * @returns {void}
 */
export function annotate(level, text) {
  console.log(`::${level}::${text.replace(/[%\r\n]/g, encodeURIComponent)}`);
}

/**
 * Prints text in which the runner obeys no command.
 * @param {string} text
 * @returns {void}
 */
export function say(text) {
  console.log(text.replace(/^(\s*:)(?=:)|(##)(?=\[)/gm, "$&\u200b"));
}

/**
 * Does an action's work. At the level `error`, a fault fails the step.
 * @param {() => void} work
 * @param {"warning" | "error"} level
 * @returns {void}
 */
export function run(work, level) {
  try {
    work();
  } catch (fault) {
    if (!(fault instanceof Fault)) {
      throw fault;
    }
    annotate(level, fault.message);
    process.exitCode = level === "error" ? 1 : 0;
  }
}
