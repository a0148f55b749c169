-- What ALTER can change in an object, unless it stands at its default: the object's address, a name for the option, the
-- statement that gives it this value and the one that resets it. An option without the first is only ever reset here,
-- since the cutover's comparison reports a target that lacks it. The last column marks a trigger or rule that would fire
-- for replicated rows.
WITH tables AS (
    SELECT tableoid AS catalog, *, format('ALTER TABLE %s ', oid::regclass) AS with_children,
        format('ALTER TABLE ONLY %s ', oid::regclass) AS alone
    FROM pg_class WHERE relkind IN ('r', 'p', 'm', 'f', 'v') AND oid >= 16384 AND relpersistence <> 't'
), options(catalog, oid, name, prefix, setting, reset) AS (
    SELECT catalog, oid, o.name, alone, o.setting, o.reset FROM tables t, LATERAL (
        SELECT 'replica identity', 'REPLICA IDENTITY ' || CASE relreplident WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING'
            ELSE coalesce((SELECT 'USING INDEX ' || quote_ident(relname) FROM pg_index JOIN pg_class i
                ON i.oid = indexrelid WHERE indrelid = t.oid AND indisreplident), 'NOTHING') END,
            'REPLICA IDENTITY DEFAULT'
        WHERE relreplident <> 'd' AND relkind IN ('r', 'p')
        UNION ALL SELECT 'persistence', 'SET UNLOGGED', 'SET LOGGED' WHERE relpersistence = 'u' AND relkind = 'r'
        UNION ALL SELECT 'row security', NULL, 'DISABLE ROW LEVEL SECURITY' WHERE relrowsecurity
        UNION ALL SELECT 'forced row security', NULL, 'NO FORCE ROW LEVEL SECURITY' WHERE relforcerowsecurity
        UNION ALL SELECT 'clustering', format('CLUSTER ON %I', i.relname), 'SET WITHOUT CLUSTER'
        FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = t.oid AND indisclustered
        UNION ALL SELECT option_name, format('SET (%s = %L)', option_name, option_value),
            format('RESET (%s)', option_name)
        FROM pg_options_to_table(reloptions || ARRAY(
            SELECT 'toast.' || unnest(toast.reloptions) FROM pg_class toast WHERE toast.oid = t.reltoastrelid))
        WHERE relkind <> 'v'  -- a view's are compared with its definition
    ) o(name, setting, reset)
    UNION ALL SELECT catalog, t.oid, format('%s of %I', o.name, attname),
        format('%sALTER %I ', CASE WHEN o.name IN ('NOT NULL', 'identity') AND relkind = 'p' THEN with_children
            ELSE alone END, attname), o.setting, o.reset
    FROM tables t JOIN pg_attribute ON attrelid = t.oid AND attnum > 0 AND NOT attisdropped
    JOIN pg_type y ON y.oid = atttypid, LATERAL (
        SELECT 'NOT NULL', NULL, 'DROP NOT NULL' WHERE attnotnull
        UNION ALL SELECT 'default', NULL, CASE WHEN attidentity <> '' THEN 'DROP IDENTITY'
            WHEN attgenerated <> '' THEN 'DROP EXPRESSION' ELSE 'DROP DEFAULT' END
        WHERE atthasdef OR attidentity <> '' AND NOT relispartition
        UNION ALL SELECT 'identity', 'SET GENERATED ' || CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END,
            NULL
        WHERE attidentity <> '' AND NOT relispartition
        UNION ALL SELECT 'statistics', 'SET STATISTICS ' || attstattarget, 'SET STATISTICS -1' WHERE attstattarget >= 0
        UNION ALL SELECT 'storage', 'SET STORAGE ' || (names ->> attstorage::text),
            'SET STORAGE ' || (names ->> typstorage::text)
        FROM CAST('{"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}' AS jsonb) names
        WHERE attstorage <> typstorage
        UNION ALL SELECT 'compression', 'SET COMPRESSION ' || CASE attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END,
            'SET COMPRESSION default'
        WHERE attcompression <> ''
        UNION ALL SELECT option_name, format('SET (%s = %L)', option_name, option_value),
            format('RESET (%s)', option_name)
        FROM pg_options_to_table(attoptions)
    ) o(name, setting, reset)
    UNION ALL SELECT 'pg_class'::regclass::oid, seqrelid, 'range', format('ALTER SEQUENCE %s ', seqrelid::regclass),
        format('AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqtypid::regtype, seqincrement,
            seqmin, seqmax, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END), NULL
    FROM pg_sequence
    UNION ALL SELECT classid, objid, 'column', format('ALTER SEQUENCE %s OWNED BY ', objid::regclass),
        format('%s.%I', attrelid::regclass, attname), 'NONE'
    FROM pg_sequence JOIN pg_depend ON (classid, objid, deptype) = ('pg_class'::regclass, seqrelid, 'a')
    JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
    UNION ALL SELECT tableoid, oid, 'validation',
        CASE conrelid WHEN 0 THEN format('ALTER DOMAIN %s ', contypid::regtype)
            ELSE format('ALTER TABLE %s ', conrelid::regclass) END,
        format('VALIDATE CONSTRAINT %I', conname), NULL
    FROM pg_constraint WHERE contype IN ('c', 'f') AND convalidated AND oid >= 16384
)
SELECT catalog, oid, name, prefix || setting, prefix || reset, false FROM options
-- No ALTER is known for a "definition", so a hash of it stands for the statement. These kinds are not compared otherwise.
UNION ALL SELECT catalog, oid, 'definition', encode(sha256(convert_to(facts, getdatabaseencoding())), 'hex'), NULL, false
FROM (
    SELECT 'pg_proc'::regclass::oid, aggfnoid::oid, ROW(aggkind, aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn,
        aggminvtransfn, aggmfinalfn, aggsortop::regoperator, aggtranstype::regtype, agginitval, aggminitval)::text
    FROM pg_aggregate
    UNION ALL SELECT tableoid, oid, ROW(oprcode, oprrest, oprjoin)::text FROM pg_operator
    UNION ALL SELECT tableoid, oid, ROW(castfunc::regproc, castcontext, castmethod)::text FROM pg_cast
    UNION ALL SELECT tableoid, oid, pg_get_statisticsobjdef(oid) FROM pg_statistic_ext
    UNION ALL SELECT tableoid, oid, ROW(ARRAY(SELECT unnest(srvoptions) ORDER BY 1),
        ARRAY(SELECT usename FROM pg_user_mappings WHERE srvid = s.oid ORDER BY 1))::text
    FROM pg_foreign_server s
    UNION ALL SELECT 'pg_class'::regclass::oid, ftrelid, ARRAY(SELECT unnest(ftoptions) ORDER BY 1)::text
    FROM pg_foreign_table
    UNION ALL SELECT tableoid, oid, ARRAY(SELECT (maptokentype, mapdict::regdictionary) FROM pg_ts_config_map
        WHERE mapcfg = c.oid ORDER BY maptokentype, mapseqno)::text
    FROM pg_ts_config c
    UNION ALL SELECT tableoid, oid, ARRAY(
        SELECT ROW(grantee::regrole, privilege_type, is_grantable)::text COLLATE "C"
        FROM aclexplode(nullif(defaclacl, '{}')) WHERE privilege_type <> 'MAINTAIN' ORDER BY 1)::text
    FROM pg_default_acl
    UNION ALL SELECT tableoid, oid, coalesce(dictinitoption, '') FROM pg_ts_dict
) d(catalog, oid, facts) WHERE oid >= 16384
UNION ALL SELECT f.catalog, f.oid, 'firing of ' || subject,
    alone || CASE state WHEN 'D' THEN 'DISABLE ' WHEN 'A' THEN 'ENABLE ALWAYS ' ELSE 'ENABLE REPLICA ' END || subject,
    alone || 'ENABLE ' || subject, state <> 'D'
FROM (  -- a partition's copy of a trigger is no object of its own, so it counts as an option of that partition
    SELECT CASE tgparentid WHEN 0 THEN tableoid ELSE 'pg_class'::regclass::oid END,
        CASE tgparentid WHEN 0 THEN oid ELSE tgrelid END, tgrelid, format('TRIGGER %I', tgname), tgenabled
    FROM pg_trigger WHERE NOT tgisinternal OR tgparentid <> 0 AND tgconstrrelid = 0
    UNION ALL SELECT tableoid, oid, ev_class, format('RULE %I', rulename), ev_enabled FROM pg_rewrite
) f(catalog, oid, relation, subject, state) JOIN tables t ON t.oid = relation WHERE state <> 'O'
