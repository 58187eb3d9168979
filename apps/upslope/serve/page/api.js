// Requests to the server. Paths are relative, so the page works under any prefix.

const keyName = `upslope ${location.pathname} key`;

export class ApiError extends Error {
  /** The status is 0 if there was no reply. `field` names the field at fault. */
  constructor(message, status, field) {
    super(message);
    Object.assign(this, {status, field});
  }
}

export const hasKey = () => sessionStorage.getItem(keyName) !== null;
export const setKey = key => sessionStorage.setItem(keyName, key);

export async function request(path, options = {}) {
  const headers = hasKey() ? {Authorization: `Bearer ${sessionStorage.getItem(keyName)}`} : {};
  const reply = await fetch(path, {...options, headers}).catch(() => {
    throw new ApiError("The server cannot be reached.", 0);
  });
  if (reply.ok) return reply;
  // A proxy's error is not JSON.
  const {error} = await reply.json().catch(() => ({}));
  throw new ApiError(error?.message ?? `The server answered with status ${reply.status}.`, reply.status, error?.param);
}

export const getJson = async path => (await request(path)).json();
export const getBlob = async path => (await request(path)).blob();

/** Each field is text, a Blob, or a list of them. FormData would change a prompt's line breaks, and so its result. */
export function multipart(fields) {
  const boundary = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const parts = Object.entries(fields).flatMap(([name, values]) => [values].flat().flatMap(value => [
    `--${boundary}\r\nContent-Disposition: form-data; name="${name}"`,
    value instanceof Blob ? `; filename="${name}"` : "",
    "\r\n\r\n", value, "\r\n",
  ]));
  return new Blob([...parts, `--${boundary}--\r\n`], {type: `multipart/form-data; boundary=${boundary}`});
}
