-- The object w(catalog, id) with its parts, each with the xmin of its catalog row. A column has two such rows.
SELECT w.catalog, w.id, 0, coalesce(
    (SELECT xmin FROM pg_class WHERE w.catalog = tableoid AND oid = w.id),
    (SELECT xmin FROM pg_proc WHERE w.catalog = tableoid AND oid = w.id),
    (SELECT xmin FROM pg_type WHERE w.catalog = tableoid AND oid = w.id),
    (SELECT xmin FROM pg_namespace WHERE w.catalog = tableoid AND oid = w.id))
UNION ALL SELECT tableoid, oid, 0, xmin FROM pg_constraint WHERE w.catalog = 'pg_type'::regclass AND contypid = w.id
UNION ALL SELECT part.* FROM pg_class c, LATERAL (
    SELECT c.tableoid, c.oid, attnum::int, xmin FROM pg_attribute
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND c.relkind <> 'S'
    UNION ALL SELECT c.tableoid, c.oid, adnum, xmin FROM pg_attrdef WHERE adrelid = c.oid
    UNION ALL SELECT c.tableoid, indexrelid, 0, unnest(ARRAY[i.xmin, x.xmin]) FROM pg_index i
    JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = c.oid
    UNION ALL SELECT tableoid, oid, 0, xmin FROM pg_constraint WHERE conrelid = c.oid
    UNION ALL SELECT tableoid, oid, 0, xmin FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal
    UNION ALL SELECT tableoid, oid, 0, xmin FROM pg_rewrite WHERE ev_class = c.oid AND rulename <> '_RETURN'
    UNION ALL SELECT tableoid, oid, 0, xmin FROM pg_policy WHERE polrelid = c.oid
    UNION ALL SELECT tableoid, oid, 0, xmin FROM pg_statistic_ext WHERE stxrelid = c.oid
    UNION ALL SELECT c.tableoid, seqrelid, 0, unnest(ARRAY[s.xmin, x.xmin]) FROM pg_depend
    JOIN pg_sequence s ON seqrelid = objid JOIN pg_class x ON x.oid = objid
    WHERE refclassid = c.tableoid AND refobjid = c.oid AND classid = c.tableoid AND deptype IN ('a', 'i')
) part WHERE w.catalog = 'pg_class'::regclass AND c.oid = w.id AND c.relkind NOT IN ('i', 'I')
