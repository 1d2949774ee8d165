// The real `oidc-provider` on loopback, with its own sign-in pages. Any password is right.
// Arguments: its module, the port, and the redirect URI of its one client.

const [module, port, redirect] = process.argv.slice(2);
const { default: Provider } = await import(module);
const GROUPS = { ann: ["staff", "sre"], bob: ["guests"] };

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "sayso", client_secret: "client-secret-51d2", redirect_uris: [redirect] }],
  claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, name: `${sub} Lee`, email: `${sub}@example.com`, email_verified: true, groups: GROUPS[sub] }),
  }),
});
// Its pages would load a font from the internet.
provider.use(async (context, next) => {
  await next();
  if (typeof context.body === "string") context.body = context.body.replace(/@import url\(.*?\);/g, "");
});
provider.listen(Number(port), "127.0.0.1");
