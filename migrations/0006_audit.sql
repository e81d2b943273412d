-- Whose content is erased, each with the record of its erasure. Verification checks one against the other.
CREATE TABLE ledger.erasures (
    index bigint PRIMARY KEY,
    erased_by bigint NOT NULL CHECK (erased_by > index)
);
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.erasures
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse();

DROP TRIGGER append_only ON ledger.contents;
CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger.contents
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse();
CREATE TRIGGER only_erased BEFORE DELETE ON ledger.contents
    FOR EACH STATEMENT WHEN (current_setting('redoubt.erasing', true) IS DISTINCT FROM 'on')
    EXECUTE FUNCTION ledger.refuse();

-- The one way for the ledger's role to remove content.
CREATE FUNCTION ledger.erase(indexes bigint[], record bigint) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog AS $$
    INSERT INTO ledger.erasures SELECT unnest(indexes), record;
    SELECT set_config('redoubt.erasing', 'on', true);
    DELETE FROM ledger.contents WHERE index = ANY(indexes);
$$;
REVOKE ALL ON FUNCTION ledger.erase FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ledger.erase TO redoubt_ledger;
GRANT SELECT ON ledger.erasures TO redoubt_ledger;

-- For an auditor's filters. Each index slows every commit, so a target or an actor alone is scanned for.
CREATE INDEX records_by_kind ON ledger.records (kind, index);
CREATE INDEX records_by_scope ON ledger.records (scope);
CREATE INDEX records_by_time ON ledger.records (time_micros);
CREATE INDEX records_not_allowed ON ledger.records (decision, index) WHERE decision <> 'allow';
