// The conformance runner cannot be given a token, and the server never serves without one.
// Loaded with `node --import`, this adds it to each request for that one server.
import { subscribe } from "node:diagnostics_channel";

const server = new URL(process.env.SERVER_URL);
const authorization = `Bearer ${process.env.SERVER_TOKEN}`;

subscribe("undici:request:create", ({ request }) => {
  if (new URL(request.origin).host === server.host) request.addHeader("authorization", authorization);
});
subscribe("http.client.request.created", ({ request }) => {
  if (request.host === server.hostname) request.setHeader("authorization", authorization);
});
