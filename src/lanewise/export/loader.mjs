// Loads and runs a model that Lanewise has exported to WebAssembly, in a browser or in Node.

const ARRAYS = {
  Float32Array, Float64Array, Int8Array, Int16Array, Int32Array, BigInt64Array,
  Uint8Array, Uint16Array, Uint32Array, BigUint64Array,
};
const PAGE_BYTES = 65536;

async function compile(source) {
  if (source instanceof WebAssembly.Module) return source;
  if (typeof source === "string" || source instanceof URL) {
    const files = globalThis.process?.getBuiltinModule?.("node:fs/promises");
    const isFile = files && !/^(https?|data|blob):/.test(source);
    const path = /^file:/.test(source) ? new URL(source) : source;
    source = await (isFile ? files.readFile(path) : fetch(source));
  }
  if (source instanceof Response) {
    if (!source.ok) throw new Error(`cannot load ${source.url}: status ${source.status}`);
    source = await source.arrayBuffer();
  }
  return WebAssembly.compile(source);
}

const count = (dims) => dims.reduce((a, b) => a * b, 1);

function fill(into, given, { name, type, dims }) {
  const what = `input ${JSON.stringify(name)}`;
  if (given == null) throw new TypeError(`${what} is missing`);
  if (given.dims && String(given.dims) !== String(dims)) {
    throw new RangeError(`${what} must have the shape [${dims}], but it has [${given.dims}]`);
  }
  const data = given.data ?? given;
  const kind = into[Symbol.toStringTag];
  const isList = Array.isArray(data) && (kind[0] === "F" || !/float/.test(type)); // or it is bits
  if (!isList && data[Symbol.toStringTag]?.replace("Clamped", "") !== kind) {
    throw new TypeError(`${what} holds ${type}, so it needs a ${kind}`);
  }
  if (data.length !== into.length) {
    throw new RangeError(`${what} must have ${into.length} elements, but it has ${data.length}`);
  }
  if (!isList) return into.set(data);
  for (const [index, item] of data.entries()) {
    const isNumber = ["number", "bigint", "boolean"].includes(typeof item);
    const fits = isNumber && (kind[0] === "F" || Number.isInteger(Number(item)));
    if (fits) into[index] = kind[0] === "B" ? BigInt(item) : Number(item);
    if (!fits || (kind[0] !== "F" && into[index] != item)) {
      throw new RangeError(`element ${index} of ${what} is not a value of ${type}`);
    }
  }
}

/**
 * Each call gives a model with its own memory and state.
 * @param {string | URL | Response | BufferSource | WebAssembly.Module} [source] the .wasm file
 */
export async function load(source = new URL("net.wasm", import.meta.url)) {
  const module = await compile(await source);
  const [section] = WebAssembly.Module.customSections(module, "lanewise");
  if (!section) throw new TypeError("this WebAssembly module was not exported by Lanewise");
  const layout = JSON.parse(new TextDecoder().decode(section));
  const memory = new WebAssembly.Memory({ initial: Math.ceil(layout.end / PAGE_BYTES) });
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, layout.arena),
  };
  const { exports } = await WebAssembly.instantiate(module, { env });
  const view = ({ array, at, tensor }) => new ARRAYS[array](memory.buffer, at, count(tensor.dims));
  const [inputs, outputs] = [layout.inputs.map(view), layout.outputs.map(view)];
  const [init, run] = [exports[`${layout.name}_init`], exports[`${layout.name}_run`]];
  init(layout.arena);

  function result({ tensor, shapeAt }, number) {
    const shape = shapeAt && new BigInt64Array(memory.buffer, shapeAt, tensor.dims.length);
    const dims = shape ? Array.from(shape, Number) : [...tensor.dims];
    return [tensor.name, { data: outputs[number].slice(0, count(dims)), dims, type: tensor.type }];
  }

  return {
    inputs: layout.inputs.map(({ tensor }) => structuredClone(tensor)),
    outputs: layout.outputs.map(({ tensor }) => structuredClone(tensor)),
    /** Puts a stateful model back as it was loaded. */
    reset: () => init(layout.arena),
    /** From the inputs by name to the outputs by name, each a new `{ data, dims, type }`. */
    run(feeds = {}) {
      layout.inputs.forEach(({ tensor }, number) => {
        fill(inputs[number], Object.hasOwn(feeds, tensor.name) ? feeds[tensor.name] : null, tensor);
      });
      const status = run(...layout.arguments);
      if (status) throw Object.assign(new RangeError(layout.errors[status - 1]), { code: status });
      return Object.fromEntries(layout.outputs.map(result));
    },
  };
}
