-- Each name's releases, stages and rollout.
CREATE TABLE release.aliases (
    name text PRIMARY KEY,
    -- JSON.
    state text NOT NULL,
    -- The step that is under way, as `state` has it.
    trial text,
    -- How many tasks the release that is being rolled out has been given.
    canary_tasks bigint NOT NULL DEFAULT 0
);

CREATE TABLE release.envelopes (
    digest text PRIMARY KEY,
    envelope text NOT NULL
);

-- Packages' files, by their digests, so that releases share what has not changed.
CREATE TABLE release.pieces (
    sha256 text NOT NULL,
    position integer NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (sha256, position)
);

GRANT SELECT, INSERT, UPDATE ON release.aliases, release.envelopes TO redoubt_release;
GRANT SELECT, INSERT ON release.pieces TO redoubt_release;

CREATE INDEX records_of_evaluations ON ledger.records (index) WHERE kind = 'evaluation';
