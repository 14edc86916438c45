import { save } from "./cache.mjs";
import { input, run, say } from "./runner.mjs";

if (process.env.STATE_IS_HIT === "true") {
  say("Cache not saved: its key was a hit");
} else {
  run(() => save(process.env.STATE_KEY ?? input("key")), "warning");
}
