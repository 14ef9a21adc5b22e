// Serves oidc-provider on loopback, and prints its issuer. oidc_provider.py sets it up and reads it through /control.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import Provider from "oidc-provider";

const requests = {};
const stored = new Map(); // Outlives a change of settings, as a real provider's database does.
let settings, serve;

function adapter(model) {
  const key = (id) => `${model}:${id}`;
  const having = (field, value) => [...stored].filter(([name, item]) => name.startsWith(key("")) && item[field] === value);
  return {
    upsert: async (id, item) => void stored.set(key(id), item),
    find: async (id) => stored.get(key(id)),
    findByUid: async (uid) => having("uid", uid)[0]?.[1],
    findByUserCode: async (code) => having("userCode", code)[0]?.[1],
    consume: async (id) => void (stored.get(key(id)).consumed = Math.floor(Date.now() / 1000)),
    destroy: async (id) => void stored.delete(key(id)),
    revokeByGrantId: async (id) => having("grantId", id).forEach(([name]) => stored.delete(name)),
  };
}

function build() {
  const device = settings.device_flow ? ["urn:ietf:params:oauth:grant-type:device_code"] : [];
  return new Provider(issuer, {
    adapter,
    clients: settings.clients.map((client_id) => ({
      client_id,
      application_type: "native",
      token_endpoint_auth_method: settings.secret ? "client_secret_post" : "none",
      client_secret: settings.secret || undefined,
      redirect_uris: ["http://127.0.0.1/callback"],
      grant_types: ["authorization_code", "refresh_token", ...device],
    })),
    jwks: { keys: settings.keys },
    cookies: { keys: ["for tests"] },
    claims: { openid: ["sub"], email: ["email", "email_verified"], profile: ["preferred_username", "groups"], groups: ["groups"] },
    conformIdTokenClaims: false,
    rotateRefreshToken: true,
    features: { deviceFlow: { enabled: settings.device_flow }, revocation: { enabled: true } },
    ttl: { IdToken: settings.token_seconds, DeviceCode: settings.device_code_seconds },
    findAccount: (_, sub) => ({
      accountId: sub,
      claims: () => ({
        sub,
        preferred_username: sub,
        email: `${sub}@example.org`,
        email_verified: true,
        groups: settings.groups[sub] ?? [],
      }),
    }),
  }).callback();
}

const server = createServer(async (request, response) => {
  const path = request.url.split("?")[0];
  if (path === "/control") {
    if (request.method === "POST") {
      settings = await json(request);
      serve = build();
    }
    return response.end(JSON.stringify(requests));
  }
  requests[path] = (requests[path] ?? 0) + 1;
  return settings.down ? response.writeHead(503).end() : serve(request, response);
});
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;
console.log(issuer);
console.info = console.warn = () => {}; // Its advice for production.
process.stdin.on("end", process.exit).resume(); // So that a killed test leaves no provider.
