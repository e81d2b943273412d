-- Makes Redoubt's database, unless it is there.
SELECT 'CREATE DATABASE redoubt TEMPLATE template0 ENCODING ''UTF8'' LOCALE ''C'''
WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = 'redoubt') \gexec
