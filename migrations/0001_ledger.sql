CREATE SCHEMA ledger;

-- One row. Whoever appends locks it first, which makes one history of many writers.
CREATE TABLE ledger.head (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    size bigint NOT NULL
);
INSERT INTO ledger.head (size) VALUES (0);

CREATE TABLE ledger.records (
    index bigint PRIMARY KEY CHECK (index >= 0),
    -- The exact bytes that were hashed.
    leaf bytea NOT NULL CHECK (length(leaf) <= 65535),
    -- The leaf's hash, then the hash of each subtree that this leaf completes.
    nodes bytea NOT NULL,
    -- A signed note over the tree up to here, on the last row of each commit.
    checkpoint text,
    -- Copies of the leaf's fields, for queries. Verification compares them with the leaf.
    sender text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    time_micros bigint NOT NULL,
    kind text NOT NULL,
    scope text COLLATE "C" NOT NULL,
    run text COLLATE "C",
    actor text NOT NULL,
    target text NOT NULL,
    decision text,
    opens boolean NOT NULL,
    UNIQUE (sender, id)
);
CREATE INDEX records_by_run ON ledger.records (run, index);

-- Arguments and the like. A leaf holds only their salted digest, so they can be erased.
CREATE TABLE ledger.contents (
    index bigint PRIMARY KEY,
    salt bytea NOT NULL,
    body bytea NOT NULL
);

CREATE FUNCTION ledger.refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME;
END
$$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.records
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.contents
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse();
CREATE TRIGGER append_only BEFORE DELETE OR TRUNCATE ON ledger.head
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse();

-- Roles belong to the cluster, so this one may have been made for another database or by hand.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'redoubt_ledger') THEN
        CREATE ROLE redoubt_ledger LOGIN;
    END IF;
END $$;
GRANT USAGE ON SCHEMA ledger TO redoubt_ledger;
GRANT SELECT, INSERT ON ledger.records, ledger.contents TO redoubt_ledger;
GRANT SELECT, UPDATE ON ledger.head TO redoubt_ledger;
