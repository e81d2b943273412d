-- Each run that was admitted, and each token for an agent outside a sandbox.
CREATE TABLE release.runs (
    id text PRIMARY KEY,
    -- Who alone may renew its token. Empty until a router's runner first asks, and null with no sandbox.
    runner text,
    -- The id of its current token, and that token's claims as JSON.
    token text NOT NULL,
    claims text NOT NULL,
    expires timestamptz NOT NULL,
    ended timestamptz,
    -- With no sandbox, and until its token is dead: JSON, as the exact text that the token has the digest of.
    profile text,
    -- Of its id and its runner, for as long as it lives in a sandbox.
    seal bytea NOT NULL DEFAULT ''
);
CREATE INDEX runs_outside ON release.runs (expires) WHERE runner IS NULL;

-- People's requests that have been taken. One that a runner has passed on is retried, with the same effect.
CREATE TABLE release.requests (
    id text PRIMARY KEY,
    effect text,
    taken timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE ledger.requests (
    id text PRIMARY KEY,
    taken timestamptz NOT NULL DEFAULT now()
);

GRANT SELECT, INSERT, UPDATE, DELETE ON release.runs, release.requests TO redoubt_release;
GRANT SELECT, INSERT, DELETE ON ledger.requests TO redoubt_ledger;

-- The ledger has each run's profile, in a form that can be erased. Only a live token needs another copy.
-- No record has the freezes that a token lists, so these claims pass for later than every thaw.
INSERT INTO release.runs (id, token, claims, expires, profile)
SELECT run, '', json_build_object(
        'jti', '', 'run', run, 'scope', scope, 'profile', digest, 'launched_by', actor, 'signed_by', signer,
        'freezes', '[]'::json, 'thawed_through', 9223372036854775807, 'expires', expires,
        'unsandboxed', json_build_object('working_directory', '', 'user_home', '', 'caller_state', '')
    ), to_timestamp(expires), profile
FROM (
    SELECT run, scope, actor, substring(text FROM '"signed_by":("(?:[^"\\]|\\.)*")')::json AS signer,
        substring(text FROM '"profile":"([0-9a-f]{64})"') AS digest,
        substring(text FROM '"expires":([0-9]+)')::bigint AS expires
    FROM ledger.records, convert_from(leaf, 'UTF8') text
    WHERE kind = 'token' AND target = 'issue' AND decision = 'allow'
) issued JOIN release.profiles USING (digest)
WHERE to_timestamp(expires) > now()
ON CONFLICT DO NOTHING;
DROP TABLE release.profiles;

-- A seal is a MAC under a key that Postgres does not have. `release` fills in the empty ones once.
ALTER TABLE release.aliases ADD revision bigint NOT NULL DEFAULT 0, ADD seal bytea NOT NULL DEFAULT '';
ALTER TABLE release.pins ADD revision bigint NOT NULL DEFAULT 0, ADD seal bytea NOT NULL DEFAULT '';
-- `signature` is the approver's JWT, and `signed` the request that it is for.
ALTER TABLE release.approvals ADD seal bytea NOT NULL DEFAULT '',
    ADD signature text NOT NULL DEFAULT '', ADD signed bytea NOT NULL DEFAULT '';

-- When a release that can still run was last seen to have the file.
ALTER TABLE release.pieces ADD needed timestamptz NOT NULL DEFAULT now();
GRANT UPDATE, DELETE ON release.pieces TO redoubt_release;

-- An erasure also takes the copies that `release` has.
CREATE FUNCTION ledger.erase_copies(indexes bigint[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog AS $$
    WITH erased AS (
        UPDATE release.approvals own SET args = '"(erased)"', digest = '', note = '', signature = '', signed = '',
            state = CASE WHEN state IN ('pending', 'approved') THEN 'cancelled' ELSE state END
        FROM ledger.records
        WHERE index = ANY(indexes) AND records.run = own.run AND position(convert_to(own.id, 'UTF8') IN leaf) > 0
        RETURNING own.id
    )
    DELETE FROM release.notices USING erased WHERE position(erased.id IN body) > 0;
    UPDATE release.runs SET profile = NULL WHERE profile IS NOT NULL AND expires < now();
$$;
REVOKE ALL ON FUNCTION ledger.erase_copies FROM PUBLIC;
SELECT ledger.erase_copies(ARRAY(SELECT index FROM ledger.erasures));

CREATE OR REPLACE FUNCTION ledger.erase(indexes bigint[], record bigint) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog AS $$
    INSERT INTO ledger.erasures SELECT unnest(indexes), record;
    SELECT set_config('redoubt.erasing', 'on', true);
    DELETE FROM ledger.contents WHERE index = ANY(indexes);
    SELECT ledger.erase_copies(indexes);
$$;
