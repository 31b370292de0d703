// Writes zod_schemas.json: `npm install zod@4 && node zod_schemas.mjs > zod_schemas.json`
import { z } from "zod";

const tree = z.object({ get children() { return z.array(tree); } });
const cases = {
  email: [z.email(), "a@b.co"],
  url: [z.url(), "https://example.com/a"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000"],
  datetime: [z.iso.datetime(), "2026-01-02T03:04:05Z"],
  date: [z.iso.date(), "2026-01-02"],
  time: [z.iso.time(), "03:04:05"],
  duration: [z.iso.duration(), "P1D"],
  ipv4: [z.ipv4(), "10.0.0.1"],
  ipv6: [z.ipv6(), "::1"],
  cidr: [z.cidrv4(), "10.0.0.0/8"],
  hostname: [z.hostname(), "example.com"],
  base64: [z.base64(), "aGk="],
  emoji: [z.emoji(), "😀"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  e164: [z.e164(), "+4712345678"],
  affixes: [z.string().startsWith("a").endsWith("z").min(2), "abz"],
  lower: [z.string().lowercase(), "ab"],
  int: [z.int().positive(), 3],
  multiple: [z.number().multipleOf(0.5).max(9), 1.5],
  nullable: [z.string().nullable().default(null), null],
  record: [z.record(z.string(), z.number()), { a: 1 }],
  keyed: [z.record(z.enum(["a", "b"]), z.number()), { a: 1, b: 2 }],
  short_keys: [z.record(z.string().max(3), z.number()), { a: 1 }],
  tuple: [z.tuple([z.string(), z.number()]).rest(z.boolean()), ["a", 1, true]],
  tagged: [z.discriminatedUnion("k", [z.object({ k: z.literal(1) }), z.object({ k: z.literal(2) })]), { k: 2 }],
  both: [z.intersection(z.looseObject({ a: z.number() }), z.looseObject({ b: z.number() })), { a: 1, b: 2 }],
  never: [z.object({ a: z.never().optional() }), {}],
  template: [z.templateLiteral(["v", z.number()]), "v1"],
  tree: [tree, { children: [{ children: [] }] }],
};
const rows = Object.entries(cases).map(([name, [type, value]]) => {
  const whole = z.object({ x: type });
  return ` ${JSON.stringify(name)}: ${JSON.stringify([z.toJSONSchema(whole), whole.parse({ x: value })])}`;
});
console.log(`{\n${rows.join(",\n")}\n}`);
