import { readdirSync, statSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join, resolve } from "node:path";

const client = createRequire(import.meta.url)("@actions/artifact").default;
const input = (name) => process.env[`INPUT_${name.toUpperCase()}`];

const isWanted = (name) => input("include-hidden-files") === "true" || !name.startsWith(".");
const filesAt = (path) =>
  statSync(path).isFile() ? [path] : readdirSync(path).filter(isWanted).flatMap((name) => filesAt(join(path, name)));

const path = resolve(input("path"));
await client.uploadArtifact(input("name"), filesAt(path), statSync(path).isFile() ? dirname(path) : path, {
  retentionDays: Number(input("retention-days")) || undefined,
  compressionLevel: Number(input("compression-level")),
});
