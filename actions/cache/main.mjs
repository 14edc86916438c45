import { restore } from "./cache.mjs";
import { run } from "./runner.mjs";

run(restore, "error");
