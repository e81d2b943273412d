CREATE SCHEMA release;

-- Every profile that a run was admitted with, once for each owner who signed it.
CREATE TABLE release.profiles (
    digest text NOT NULL,
    signed_by text NOT NULL,
    -- JSON, as the exact text that the digest is of.
    profile text NOT NULL,
    signature text NOT NULL,
    first_admitted timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (digest, signed_by)
);

DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'redoubt_release') THEN
        CREATE ROLE redoubt_release LOGIN;
    END IF;
END $$;
GRANT USAGE ON SCHEMA release TO redoubt_release;
GRANT SELECT, INSERT ON release.profiles TO redoubt_release;
