import { createRequire } from "node:module";
import { resolve } from "node:path";

const require = createRequire(import.meta.url);
const [client, { minimatch }] = [require("@actions/artifact").default, require("minimatch")];
const { INPUT_NAME: name, INPUT_PATTERN: pattern, INPUT_PATH: folder } = process.env;

const { artifacts } = await client.listArtifacts({ latest: true });
const wanted = artifacts.filter((one) => (name ? one.name === name : minimatch(one.name, pattern || "*")));
if (name && wanted.length === 0) {
  throw new Error(`there is no artifact ${name}`);
}
// As in the real action since v5, an artifact gets no folder of its own if it is the only one.
for (const one of wanted) {
  await client.downloadArtifact(one.id, { path: resolve(folder, wanted.length === 1 ? "" : one.name) });
}
