CREATE TABLE release.approvals (
    id text PRIMARY KEY,
    -- The token's id and the crossing's digest: all that the approval is good for.
    token text NOT NULL,
    digest text NOT NULL,
    -- The token's claims, as JSON.
    claims text NOT NULL,
    run text NOT NULL,
    kind text NOT NULL,
    -- Both JSON, which has no NUL for Postgres to refuse.
    target text NOT NULL,
    args text NOT NULL,
    reason text NOT NULL,
    other_approver boolean NOT NULL,
    state text NOT NULL DEFAULT 'pending',
    decided_by text,
    note text NOT NULL DEFAULT '',
    -- The call that used it, or that was told of its expiry.
    claim text,
    repeats text,
    created timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires timestamptz NOT NULL
);
CREATE UNIQUE INDEX approvals_open ON release.approvals (token, digest)
    WHERE state IN ('pending', 'approved');
CREATE INDEX approvals_by_crossing ON release.approvals (token, digest, created);
CREATE INDEX approvals_by_run ON release.approvals (run);

-- Webhook messages that have yet to be taken.
CREATE TABLE release.notices (
    id text PRIMARY KEY,
    -- The digest of the URL, which may itself be a secret.
    webhook text NOT NULL,
    body text NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    due timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE release.secrets (
    name text NOT NULL,
    scope text NOT NULL,
    hosts text[] NOT NULL,
    cleartext boolean NOT NULL,
    -- A nonce and AES-256-GCM over the value, which also covers the columns above.
    sealed bytea NOT NULL,
    set_by text NOT NULL,
    time timestamptz NOT NULL DEFAULT now(),
    -- For a run's own, in case its end is never heard of.
    expires timestamptz,
    PRIMARY KEY (name, scope)
);

CREATE TABLE release.authority (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    certificate text NOT NULL,
    sealed_key bytea NOT NULL
);

CREATE TABLE release.pins (
    -- The digest of the scope, the server's name and identity, and the tool's name.
    key text PRIMARY KEY,
    scope text NOT NULL,
    server text NOT NULL,
    -- All three JSON.
    tool text NOT NULL,
    pinned text NOT NULL,
    offered text,
    change text UNIQUE
);

GRANT SELECT, INSERT, UPDATE, DELETE
    ON release.approvals, release.notices, release.secrets, release.pins TO redoubt_release;
GRANT SELECT, INSERT ON release.authority TO redoubt_release;
