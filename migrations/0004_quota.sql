CREATE SCHEMA quota;

-- One budget in one of its windows. Money is in billionths of a US dollar.
CREATE TABLE quota.accounts (
    scope text NOT NULL,
    measure text NOT NULL,
    per text NOT NULL,
    -- In seconds since 1970, and 0 for a total.
    ends bigint NOT NULL,
    -- As it was last asked about. The limits in force are in profiles and signed orders.
    last_limit bigint NOT NULL,
    held bigint NOT NULL CHECK (held >= 0),
    spent bigint NOT NULL CHECK (spent >= 0),
    estimated bigint NOT NULL,
    peak bigint NOT NULL,
    updated timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (scope, measure, per, ends)
);

-- A hold is settled, or expires, by the transaction that empties or deletes it, and so only once.
CREATE TABLE quota.holds (
    id text PRIMARY KEY,
    -- The run's own.
    scope text NOT NULL,
    units bigint NOT NULL,
    -- JSON: each account, and what is held in it.
    held text NOT NULL,
    expires timestamptz NOT NULL
);

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'redoubt_quota') THEN
        CREATE ROLE redoubt_quota LOGIN;
    END IF;
END $$;

GRANT USAGE ON SCHEMA quota TO redoubt_quota;
GRANT SELECT, INSERT, UPDATE, DELETE ON quota.accounts, quota.holds TO redoubt_quota;

CREATE INDEX records_of_alerts ON ledger.records (index) WHERE kind = 'alert';
