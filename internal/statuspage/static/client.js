const timeoutMs = 10_000;
const tokenKey = "replayring-token";

/** An answer of the server that is an error. Any other failure means that it was not reached. */
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(tokenKey) !== null;
export const setToken = (token) => sessionStorage.setItem(tokenKey, token.trim());
export const forgetToken = () => sessionStorage.removeItem(tokenKey);

async function send(method, path, headers = {}) {
  // Send the token as UTF-8 bytes. fetch throws at a character above 255, and the server's refusal says more.
  if (hasToken()) {
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(tokenKey)))}`;
  }
  const reply = await fetch(`v1/${path}`, { method, headers, cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
  if (reply.ok) return reply;
  const ours = reply.headers.get("Content-Type") === "application/problem+json";
  throw new Refusal(reply.status, ours ? (await reply.json()).detail : `HTTP status ${reply.status}`);
}

export const get = async (path) => (await send("GET", path)).json();

const view = (Type) => (data) => new Type(data);
const readers = {
  BOOL: view(Uint8Array), U8: view(Uint8Array), U16: view(Uint16Array), U32: view(Uint32Array), U64: view(BigUint64Array),
  I8: view(Int8Array), I16: view(Int16Array), I32: view(Int32Array), I64: view(BigInt64Array),
  F32: view(Float32Array), F64: view(Float64Array),
  F16: (data) => new Float16Array(data), // looked up late, so that an older browser loses only this dtype
  BF16: (data) => new Float32Array(Uint32Array.from(new Uint16Array(data), (bits) => bits << 16).buffer),
};

/** Calls a data route, and gives a Map from each tensor's name to its elements. JSON would round 64-bit integers. */
export async function tensors(method, path) {
  const body = await (await send(method, path, { Accept: "application/x-safetensors" })).arrayBuffer();
  const start = 8 + new DataView(body).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(body.slice(8, start)));
  return new Map(Object.entries(header).map(([name, { dtype, data_offsets: [from, to] }]) =>
    [name, readers[dtype](body.slice(start + from, start + to))]));
}
