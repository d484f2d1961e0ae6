// An HTTP/2 server. It prints its ports, with and without TLS, and ends with its input.
const crypto = require("crypto"), fs = require("fs"), http2 = require("http2");
const pem = fs.readFileSync(process.argv[2]);
let cancelled = 0, sessions = 0;

const routes = {
  "/duplex"(request, response) {
    response.writeHead(200, { "content-type": "application/grpc" });
    request.on("data", (piece) => response.write(piece));
    request.on("end", () => {
      response.addTrailers({ "grpc-status": "0", "grpc-message": request.headers["x-say"] || "-" });
      response.end();
    });
  },
  "/trailers-only": (request) =>
    request.stream.respond({ ":status": 200, "grpc-status": "5" }, { endStream: true }),
  "/goaway"(request, response) {
    request.stream.session.close();
    setTimeout(() => response.end("after goaway"), 20);
  },
  "/reset": (request) => request.stream.close(http2.constants.NGHTTP2_INTERNAL_ERROR),
  "/hang"(request, response) {
    request.stream.on("close", () => cancelled++);
    response.write("hanging");
  },
  "/cancelled": (_, response) => response.end(String(cancelled)),
  "/big": (_, response) => response.end(Buffer.alloc(8 << 20, "x")),
};

function echo(request, response) {
  const hash = crypto.createHash("sha256");
  request.on("data", (piece) => hash.update(piece));
  request.on("end", () => {
    const { headers, httpVersion: version } = request;
    const session = request.stream?.session.number;
    response.end(JSON.stringify({ headers, version, session, sha256: hash.digest("hex") }));
  });
}

const handle = (request, response) => (routes[request.url] || echo)(request, response);
const servers = [
  http2.createSecureServer({ key: pem, cert: pem, allowHTTP1: true, maxSessionMemory: 100 }, handle),
  http2.createServer(handle),
];
const ports = servers.map((server) => new Promise((resolve) => {
  server.on("session", (session) => (session.number = ++sessions));
  server.listen(0, "127.0.0.1", () => resolve(server.address().port));
}));
Promise.all(ports).then((found) => console.log(found.join(" ")));
process.stdin.on("end", () => process.exit()).resume();
