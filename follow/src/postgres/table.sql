-- Describes the table $1.$2, and its place in the publication $3, as the JSON of a `Table`.
--
-- One text serves every version, so newer catalog columns are read through to_jsonb. It runs each
-- second, so rows are looked up by subqueries: for a join, the planner would scan whole catalogs.
--
-- The log tells of no change to a schema, so `shape` stands in for it. A catalog row gets a new xmin
-- with each change, and a new oid when it is made again, so undoing a change does not hide it.
WITH RECURSIVE
target AS MATERIALIZED (
    SELECT c.oid, relkind, relpersistence, relispartition, relnamespace
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = ($1, $2)),
-- The table and its partitions.
tree(oid) AS (
    SELECT oid FROM target
    UNION ALL
    SELECT unnest(ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid))
    FROM tree WHERE (SELECT relkind = 'p' FROM pg_class WHERE oid = tree.oid)),
-- The rows of pg_publication_namespace, which version 14 lacks.
published_schemas AS MATERIALIZED (
    SELECT objid AS entry, p.refobjid AS publication, n.refobjid AS schema
    FROM pg_depend p JOIN pg_depend n USING (classid, objid)
    WHERE classid = to_regclass('pg_catalog.pg_publication_namespace')
        AND p.refclassid = 'pg_publication'::regclass AND n.refclassid = 'pg_namespace'::regclass),
parts AS (
    SELECT l.oid, json_build_object(
            'name', (SELECT format('%I.%I', nspname, l.relname) FROM pg_namespace WHERE oid = l.relnamespace),
            'kind', CASE l.relkind WHEN 'p' THEN 'partitioned' WHEN 'f' THEN 'foreign'
                ELSE CASE l.relpersistence WHEN 'p' THEN 'logged' ELSE 'unlogged' END END,
            'identity', CASE WHEN l.relreplident <> 'f' THEN coalesce(keys.identity, '{}') END,
            'primary_key', coalesce(keys.primary_key, '{}'),
            'is_named', reach.is_named,
            'listings', reach.listings) AS part,
        -- The log tells of a root's truncation, and one that is published by name cannot be unlogged.
        concat(reach.shape, ' ', CASE WHEN l.oid <> (SELECT oid FROM target) OR NOT reach.is_named THEN l.version END) AS shape
    FROM tree,
        LATERAL (SELECT xmin AS version, * FROM pg_class WHERE oid = tree.oid OFFSET 0) l,
        LATERAL (SELECT
                array_agg(attname ORDER BY attnum) FILTER (WHERE indisprimary) AS primary_key,
                array_agg(attname ORDER BY attnum) FILTER (WHERE
                    CASE l.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) AS identity
            FROM pg_index JOIN pg_attribute ON attrelid = l.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
            WHERE indrelid = l.oid AND indimmediate) keys,
        LATERAL (WITH RECURSIVE
            -- The part, and each table that it is a partition of.
            lineage(oid, schema, type, is_partition, link, height) AS (
                SELECT l.oid, l.relnamespace, l.reltype, l.relispartition, '', 0
                UNION ALL
                SELECT parent.*, height + 1 FROM lineage, LATERAL (
                    SELECT c.oid, relnamespace, reltype, relispartition, i.xmin::text
                    FROM pg_inherits i JOIN pg_class c ON c.oid = inhparent WHERE inhrelid = lineage.oid OFFSET 0) parent
                WHERE is_partition),
            -- Each way in which a publication has the part.
            entries AS (
                SELECT lineage.oid, height, pubname, pubviaroot, pubupdate OR pubdelete AS checks_writes,
                    coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS has_generated,
                    r.oid AS by_name, s.entry AS by_schema, r.numbers
                FROM lineage CROSS JOIN pg_publication p
                    LEFT JOIN LATERAL (SELECT oid, nullif(to_jsonb(r) -> 'prattrs', 'null') AS numbers
                        FROM pg_publication_rel r WHERE (prrelid, prpubid) = (lineage.oid, p.oid) OFFSET 0) r ON true
                    LEFT JOIN published_schemas s ON (s.publication, s.schema) = (p.oid, lineage.schema)
                WHERE puballtables OR r.oid IS NOT NULL OR s.entry IS NOT NULL)
            SELECT
                EXISTS (SELECT FROM entries WHERE (pubname, height) = ($3, 0) AND by_name IS NOT NULL) AS is_named,
                -- The column list that counts is the highest if changes go by the root's name, else the lowest.
                ARRAY(SELECT DISTINCT ON (pubname) json_build_object(
                        'publication', pubname,
                        'checks_writes', checks_writes,
                        'has_generated', has_generated,
                        'columns', CASE WHEN numbers IS NOT NULL THEN ARRAY(SELECT attname FROM pg_attribute
                            WHERE attrelid = entries.oid AND numbers @> to_jsonb(attnum)) END)
                    FROM entries ORDER BY pubname, CASE WHEN pubviaroot THEN -height ELSE height END) AS listings,
                concat(
                    -- A table's type changes with its name or schema.
                    ARRAY(SELECT (oid, link, (SELECT xmin FROM pg_type WHERE oid = type),
                        (SELECT xmin FROM pg_namespace WHERE oid = schema))::text FROM lineage ORDER BY height),
                    ARRAY(SELECT (by_name, by_schema)::text FROM entries WHERE pubname = $3 ORDER BY height)) AS shape
        ) reach)
SELECT json_build_object(
    'id', c.oid::int8,
    'is_table', c.relkind IN ('r', 'p') AND c.relpersistence = 'p',
    'is_partition', c.relispartition,
    'heirs', ARRAY(SELECT (SELECT json_build_array(nspname, relname)
            FROM pg_class h JOIN pg_namespace n ON n.oid = h.relnamespace WHERE h.oid = inhrelid)
        FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'r' ORDER BY inhrelid),
    'may_select', has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(c.relnamespace, 'USAGE'),
    'is_published', published.tablename IS NOT NULL,
    'is_filtered', to_jsonb(published) ->> 'rowfilter' IS NOT NULL,
    'shape', md5(concat(
        ARRAY(SELECT shape FROM parts ORDER BY oid),
        ARRAY(SELECT xmin FROM pg_inherits WHERE inhparent = c.oid ORDER BY inhrelid),
        ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT (e.oid, e.xmin)::text FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
            JOIN pg_enum e ON e.enumtypid IN (t.oid, t.typbasetype) WHERE attrelid = c.oid ORDER BY e.oid),
        (SELECT xmin FROM pg_publication WHERE pubname = $3))),
    'parts', ARRAY(SELECT part FROM parts ORDER BY oid <> c.oid, oid),
    'columns', ARRAY(SELECT json_build_object(
            'name', a.attname,
            'type_name', CASE WHEN b.typtype = 'e' THEN 'enum' ELSE b.typname END,
            'generated', CASE a.attgenerated WHEN 's' THEN 'stored' WHEN 'v' THEN 'virtual' END)
        FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
            JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum)
)::text
FROM target c LEFT JOIN pg_publication_tables published ON (pubname, schemaname, tablename) = ($3, $1, $2)
