import { save } from "../cache.mjs";
import { input, run } from "../runner.mjs";

run(() => save(input("key")), "warning");
