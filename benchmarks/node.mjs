// Serves node.py: a model in WebAssembly, with a line of JSON for each request and each answer.
//     node node.mjs net.mjs
//     node node.mjs ONNXRUNTIME_WEB_MODULE model.onnx
import fs from "node:fs";
import readline from "node:readline";
import { pathToFileURL } from "node:url";

const [path, model] = process.argv.slice(2);
const runtime = await import(pathToFileURL(path));
if (model) runtime.env.wasm.numThreads = 1;
const net = await (model
  ? runtime.InferenceSession.create(fs.readFileSync(model), { logSeverityLevel: 3 })
  : runtime.load());

function decoded({ name, type, dims, array, bytes }) {
  const data = new globalThis[array](Uint8Array.from(Buffer.from(bytes, "base64")).buffer);
  return [name, model ? new runtime.Tensor(type, data, dims) : data];
}

function encoded([name, { data, dims }]) {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64");
  return [name, { dims, bytes }];
}

let feeds;
async function answer({ inputs, repeats }) {
  for (; repeats > 0; repeats--) await net.run(feeds);
  if (!inputs) return {};
  feeds = Object.fromEntries(inputs.map(decoded));
  return { outputs: Object.fromEntries(Object.entries(await net.run(feeds)).map(encoded)) };
}

for await (const line of readline.createInterface(process.stdin)) {
  const reply = await answer(JSON.parse(line)).catch((e) => ({ error: String(e), code: e.code }));
  console.log(JSON.stringify(reply));
}
