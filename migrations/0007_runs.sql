-- Each run that was admitted, and each token for an agent outside a sandbox.
CREATE TABLE release.runs (
    id text PRIMARY KEY,
    -- Who alone may renew its token. Empty until a router's runner first asks, and null with no sandbox.
    runner text,
    -- The id of its current token, and that token's claims as JSON.
    token text NOT NULL,
    claims text NOT NULL,
    expires timestamptz NOT NULL,
    ended timestamptz
);
CREATE INDEX runs_outside ON release.runs (expires) WHERE runner IS NULL;

-- People's requests that runners have passed on, each of which has one effect.
CREATE TABLE release.requests (
    id text PRIMARY KEY,
    effect text NOT NULL,
    taken timestamptz NOT NULL DEFAULT now()
);

GRANT SELECT, INSERT, UPDATE, DELETE ON release.runs, release.requests TO redoubt_release;
