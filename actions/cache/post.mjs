import { save } from "./cache.mjs";
import { run, say } from "./runner.mjs";

const key = process.env.STATE_UNSAVED_KEY;
run(() => (key ? save(key) : say("Cache not saved: its key was a hit")), "warning");
