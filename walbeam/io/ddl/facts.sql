-- The facts of the objects whose catalogs, OIDs and column numbers are in $1, $2 and $3, one JSON object for each. This
-- runs on both servers and on each version, so a catalog's newer columns are read through to_jsonb.
SELECT jsonb_strip_nulls(jsonb_build_object(
    'address', ARRAY[w.catalog::int8, w.id::int8, w.number], 'kind', f.kind, 'name', f.name,
    'schema', (SELECT nspname FROM pg_namespace WHERE oid = f.namespace), 'table', nullif(f.relation, 0)::int8,
    'owner', pg_get_userbyid(f.owner), 'details', f.details,
    'comment', (SELECT description FROM pg_description
        WHERE objoid = w.id AND classoid = w.catalog AND objsubid = w.number),
    'grants', (SELECT jsonb_agg(DISTINCT jsonb_build_array(
            CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END, privilege_type, is_grantable))
        FROM aclexplode(nullif(f.acl, '{}'))),
    'needs', (SELECT jsonb_agg(DISTINCT coalesce(
            -- An extension stands for its members, an element type for its array, and a relation for its row type.
            (SELECT jsonb_build_array(e.refclassid::int8, e.refobjid::int8, 0) FROM pg_depend e
             WHERE e.classid = d.refclassid AND e.objid = d.refobjid AND e.deptype = 'e' LIMIT 1),
            (SELECT CASE WHEN u.typrelid <> 0 THEN jsonb_build_array('pg_class'::regclass::int8, u.typrelid::int8, 0)
                ELSE jsonb_build_array(u.tableoid::int8, u.oid::int8, 0) END
             FROM pg_type t JOIN pg_type u ON u.oid = CASE t.typcategory WHEN 'A' THEN t.typelem ELSE t.oid END
             WHERE d.refclassid = t.tableoid AND t.oid = d.refobjid),
            jsonb_build_array(d.refclassid::int8, d.refobjid::int8, 0)))
        FROM (VALUES (w.catalog, w.id, w.number), (f.part_catalog, f.part, 0)) own(catalog, id, number), LATERAL (
            SELECT * FROM pg_depend WHERE classid = own.catalog AND objid = own.id AND objsubid = own.number OFFSET 0) d
        WHERE d.deptype = 'n' AND d.refobjid >= 16384)))
FROM unnest($1::oid[], $2::oid[], $3::int[]) w(catalog, id, number), LATERAL (
    SELECT 'schema', nspname::text, 0::oid, 0::oid, nspowner, coalesce(nspacl, acldefault('n', nspowner)),
        0::oid, 0::oid, '{}'::jsonb
    FROM pg_namespace WHERE w.catalog = 'pg_namespace'::regclass AND oid = w.id

    UNION ALL SELECT 'extension', extname, extnamespace, 0, NULL, NULL, 0, 0, jsonb_build_object('version', extversion)
    FROM pg_extension WHERE w.catalog = 'pg_extension'::regclass AND oid = w.id

    UNION ALL SELECT CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' WHEN 'S' THEN 'sequence'
            WHEN 'c' THEN 'composite type' WHEN 'f' THEN 'foreign table' ELSE 'table' END,
        relname, relnamespace, 0, relowner,
        CASE relkind WHEN 'c' THEN (SELECT coalesce(typacl, acldefault('T', typowner)) FROM pg_type WHERE oid = reltype)
            ELSE coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)) END,
        'pg_rewrite'::regclass, (SELECT oid FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN'),
        jsonb_build_object(
            'unlogged', relpersistence = 'u', 'row_security', relrowsecurity, 'forces_security', relforcerowsecurity,
            'options', coalesce(reloptions, '{}') || ARRAY(
                SELECT 'toast.' || unnest(t.reloptions) FROM pg_class t WHERE t.oid = c.reltoastrelid),
            'query', CASE WHEN relkind IN ('v', 'm') THEN rtrim(pg_get_viewdef(c.oid), ';') END,
            'type_comment', CASE relkind WHEN 'c' THEN obj_description(reltype, 'pg_type') END
        ) || CASE WHEN relkind IN ('r', 'p', 'f') THEN jsonb_build_object(
            'partition_key', CASE relkind WHEN 'p' THEN pg_get_partkeydef(c.oid) END,
            'bound', pg_get_expr(relpartbound, 0), 'of_type', nullif(reloftype, 0)::regtype::text,
            'method', (SELECT nullif(amname, 'heap') FROM pg_am WHERE oid = relam),
            'parents', ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
            'replica_identity', relreplident)
        WHEN relkind = 'S' THEN (SELECT jsonb_build_object(
            'parameters', format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE',
                seqincrement, seqmin, seqmax, seqstart, seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END),
            'type', format_type(seqtypid, NULL), 'is_identity', d.deptype = 'i',
            'owned_by', CASE WHEN d.objid IS NOT NULL THEN ARRAY[d.refclassid::int8, d.refobjid::int8, refobjsubid] END)
            FROM pg_sequence LEFT JOIN pg_depend d ON d.classid = c.tableoid AND d.objid = c.oid
                AND d.refobjsubid > 0 AND d.deptype IN ('a', 'i')
            WHERE seqrelid = c.oid)
        ELSE '{}' END
    FROM pg_class c
    WHERE w.catalog = 'pg_class'::regclass AND w.number = 0 AND oid = w.id AND relkind NOT IN ('i', 'I', 't')

    UNION ALL SELECT 'column', attname, 0, attrelid, NULL, attacl, 'pg_attrdef'::regclass, d.oid, jsonb_build_object(
        'type', format_type(atttypid, atttypmod), 'type_id', concat(atttypid, ' ', atttypmod, ' ', attcollation),
        'collation', nullif(attcollation, t.typcollation)::regcollation::text, 'not_null', attnotnull,
        'default', pg_get_expr(adbin, adrelid), 'generated', nullif(attgenerated::text, ''),
        'identity', nullif(attidentity::text, ''), 'is_inherited', attinhcount > 0, 'is_local', attislocal,
        'sequence', (SELECT objid::int8 FROM pg_depend WHERE attidentity <> '' AND refclassid = w.catalog
            AND refobjid = attrelid AND refobjsubid = attnum AND classid = w.catalog AND deptype = 'i' LIMIT 1),
        'missing', (  -- the value of the rows that are older than the column; only a partition stores it
            SELECT array_to_string(m.attmissingval, '') FROM (
                SELECT a.attrelid UNION ALL SELECT relid FROM pg_class, pg_partition_tree(oid)
                WHERE oid = a.attrelid AND relkind = 'p' AND a.attinhcount = 0) member(id)
            JOIN pg_attribute m ON m.attrelid = member.id AND m.attname = a.attname AND m.atthasmissing LIMIT 1),
        'statistics', nullif(attstattarget, -1), 'options', attoptions,
        'storage', nullif(attstorage, t.typstorage), 'usual_storage', t.typstorage,
        'compression', nullif(attcompression::text, ''))
    FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef d ON adrelid = attrelid AND adnum = attnum
    WHERE w.catalog = 'pg_class'::regclass AND w.number > 0 AND attrelid = w.id AND attnum = w.number

    UNION ALL SELECT 'index', relname, relnamespace, indrelid, NULL, NULL, 0, 0, jsonb_build_object(
        'definition', substring(pg_get_indexdef(c.oid) FROM '^(?:[^"]|"[^"]*")*? (USING .*)$'), 'unique', indisunique,
        'options', reloptions, 'is_replica_identity', indisreplident, 'is_clustered', indisclustered,
        'parents', ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid),
        'of_constraint', EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'i'))
    FROM pg_class c JOIN pg_index ON indexrelid = c.oid
    WHERE w.catalog = 'pg_class'::regclass AND w.number = 0 AND c.oid = w.id AND (indisvalid OR relkind = 'I')

    UNION ALL SELECT 'constraint', conname, connamespace, conrelid, NULL, NULL, 0, 0, jsonb_build_object(
        'type', contype, 'definition', regexp_replace(pg_get_constraintdef(c.oid), ' NOT VALID$', ''),
        'is_valid', convalidated, 'is_inherited', coninhcount > 0 OR conparentid <> 0,
        'timing', CASE WHEN condeferred THEN 'DEFERRABLE INITIALLY DEFERRED'
            WHEN condeferrable THEN 'DEFERRABLE INITIALLY IMMEDIATE' ELSE 'NOT DEFERRABLE' END,
        'is_enforced', coalesce(to_jsonb(c) -> 'conenforced', 'true'), 'no_inherit', connoinherit,
        'index', CASE WHEN contype IN ('p', 'u', 'x') THEN conindid::int8 END,
        'column', (SELECT attname FROM pg_attribute WHERE contype = 'n' AND attrelid = conrelid AND attnum = conkey[1]),
        'references', nullif(confrelid, 0)::int8, 'references_sql', nullif(confrelid, 0)::regclass::text)
    FROM pg_constraint c WHERE w.catalog = 'pg_constraint'::regclass AND oid = w.id AND conrelid <> 0
        AND contype <> 't' AND (contype <> 'f' OR conparentid = 0)

    UNION ALL SELECT 'domain constraint', conname, connamespace, 0, NULL, NULL, 0, 0, jsonb_build_object(
        'definition', regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', ''), 'is_valid', convalidated,
        'domain', contypid::int8)
    FROM pg_constraint WHERE w.catalog = 'pg_constraint'::regclass AND oid = w.id AND contypid <> 0 AND contype = 'c'

    UNION ALL SELECT 'trigger', tgname, 0, tgrelid, NULL, NULL, 0, 0, jsonb_build_object(
        'definition', pg_get_triggerdef(oid), 'table_sql', tgrelid::regclass::text, 'enabled', tgenabled,
        'is_inherited', tgparentid <> 0)
    FROM pg_trigger WHERE w.catalog = 'pg_trigger'::regclass AND oid = w.id AND NOT tgisinternal

    UNION ALL SELECT 'rule', rulename, 0, ev_class, NULL, NULL, 0, 0, jsonb_build_object(
        'definition', pg_get_ruledef(oid), 'table_sql', ev_class::regclass::text, 'enabled', ev_enabled)
    FROM pg_rewrite WHERE w.catalog = 'pg_rewrite'::regclass AND oid = w.id AND rulename <> '_RETURN'

    UNION ALL SELECT 'policy', polname, 0, polrelid, NULL, NULL, 0, 0, jsonb_build_object(
        'command', polcmd, 'is_permissive', polpermissive, 'using', pg_get_expr(polqual, polrelid),
        'check', pg_get_expr(polwithcheck, polrelid),
        'roles', ARRAY(SELECT CASE r WHEN 0 THEN 'public' ELSE pg_get_userbyid(r) END FROM unnest(polroles) r))
    FROM pg_policy WHERE w.catalog = 'pg_policy'::regclass AND oid = w.id

    UNION ALL SELECT 'statistics', stxname, stxnamespace, stxrelid, stxowner, NULL, 0, 0, jsonb_build_object(
        'definition', pg_get_statisticsobjdef(oid), 'statistics', nullif(stxstattarget, -1),
        'table_sql', stxrelid::regclass::text)
    FROM pg_statistic_ext WHERE w.catalog = 'pg_statistic_ext'::regclass AND oid = w.id

    UNION ALL SELECT CASE typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' ELSE 'range type' END,
        typname, typnamespace, 0, typowner, coalesce(typacl, acldefault('T', typowner)), 0, 0, CASE typtype
        WHEN 'e' THEN jsonb_build_object('labels', ARRAY(SELECT jsonb_build_array(e.oid::int8, enumlabel)
            FROM pg_enum e WHERE enumtypid = t.oid ORDER BY enumsortorder))
        WHEN 'd' THEN jsonb_build_object(
            'type', format_type(typbasetype, typtypmod), 'not_null', typnotnull,
            'default', pg_get_expr(typdefaultbin, 0), 'collation', nullif(
                typcollation, (SELECT b.typcollation FROM pg_type b WHERE b.oid = t.typbasetype))::regcollation::text)
        ELSE (SELECT jsonb_build_object('definition', concat(
            'SUBTYPE = ', format_type(rngsubtype, NULL), ', MULTIRANGE_TYPE_NAME = ', rngmultitypid::regtype,
            ', COLLATION = ' || nullif(rngcollation, 0)::regcollation, ', SUBTYPE_DIFF = ' || nullif(rngsubdiff, 0)::regproc,
            ', CANONICAL = ' || nullif(rngcanonical, 0)::regproc, (SELECT format(', SUBTYPE_OPCLASS = %s.%I',
                opcnamespace::regnamespace, opcname) FROM pg_opclass WHERE oid = rngsubopc AND NOT opcdefault)))
            FROM pg_range WHERE rngtypid = t.oid) END
    FROM pg_type t WHERE w.catalog = 'pg_type'::regclass AND oid = w.id AND typtype IN ('e', 'd', 'r')

    UNION ALL SELECT 'routine', proname, pronamespace, 0, proowner, coalesce(proacl, acldefault('f', proowner)), 0, 0,
        jsonb_build_object(
            'arguments', oidvectortypes(proargtypes), 'is_trusted', lanpltrusted OR prokind = 'a',
            'definition', CASE WHEN prokind <> 'a' THEN pg_get_functiondef(p.oid) ELSE (SELECT concat(
                format('CREATE OR REPLACE AGGREGATE %s.%I(%s) (SFUNC = %s, STYPE = %s, SSPACE = %s',
                    pronamespace::regnamespace, proname, coalesce(nullif(pg_get_function_arguments(p.oid), ''), '*'),
                    aggtransfn, aggtranstype::regtype, aggtransspace),
                ', INITCOND = ' || quote_literal(agginitval), ', MINITCOND = ' || quote_literal(aggminitval),
                ', MSTYPE = ' || nullif(aggmtranstype, 0)::regtype, ', MSSPACE = ' || nullif(aggmtransspace, 0),
                (SELECT string_agg(format(', %s = %s', word, function), '') FROM (VALUES ('FINALFUNC', aggfinalfn),
                    ('COMBINEFUNC', aggcombinefn), ('SERIALFUNC', aggserialfn), ('DESERIALFUNC', aggdeserialfn),
                    ('MSFUNC', aggmtransfn), ('MINVFUNC', aggminvtransfn), ('MFINALFUNC', aggmfinalfn)
                ) v(word, function) WHERE function <> 0),
                (SELECT format(', SORTOP = OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                 FROM pg_operator WHERE oid = aggsortop),
                ', FINALFUNC_EXTRA = ', aggfinalextra::text, ', MFINALFUNC_EXTRA = ', aggmfinalextra::text,
                ', FINALFUNC_MODIFY = ',
                CASE aggfinalmodify WHEN 'r' THEN 'READ_ONLY' WHEN 's' THEN 'SHAREABLE' ELSE 'READ_WRITE' END,
                ', PARALLEL = ', CASE proparallel WHEN 's' THEN 'SAFE' WHEN 'r' THEN 'RESTRICTED' ELSE 'UNSAFE' END,
                CASE aggkind WHEN 'h' THEN ', HYPOTHETICAL' END, ')') FROM pg_aggregate WHERE aggfnoid = p.oid) END)
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE w.catalog = 'pg_proc'::regclass AND p.oid = w.id

    UNION ALL SELECT 'collation', collname, collnamespace, 0, collowner, NULL, 0, 0, jsonb_build_object(
        'definition', concat('DETERMINISTIC = ', collisdeterministic::text, ', PROVIDER = ', CASE collprovider
            WHEN 'c' THEN format('libc, LC_COLLATE = %L, LC_CTYPE = %L', collcollate, collctype)
            ELSE format('%s, LOCALE = %L', CASE collprovider WHEN 'i' THEN 'icu' ELSE 'builtin' END,
                coalesce(j ->> 'colllocale', j ->> 'colliculocale', collcollate)) END,
            ', RULES = ' || quote_literal(j ->> 'collicurules')))
    FROM pg_collation c, to_jsonb(c) j WHERE w.catalog = 'pg_collation'::regclass AND oid = w.id

    UNION ALL SELECT 'cast', format('(%s AS %s)', castsource::regtype, casttarget::regtype), 0, 0, NULL, NULL, 0, 0,
        jsonb_build_object('types', ARRAY[castsource::regtype::text, casttarget::regtype::text], 'definition', concat(
            CASE castmethod WHEN 'f' THEN 'WITH FUNCTION ' || castfunc::regprocedure WHEN 'i' THEN 'WITH INOUT'
                ELSE 'WITHOUT FUNCTION' END,
            CASE castcontext WHEN 'a' THEN ' AS ASSIGNMENT' WHEN 'i' THEN ' AS IMPLICIT' END))
    FROM pg_cast WHERE w.catalog = 'pg_cast'::regclass AND oid = w.id

    UNION ALL SELECT 'default privileges', defaclobjtype::text, defaclnamespace, 0, defaclrole, defaclacl, 0, 0, '{}'
    FROM pg_default_acl WHERE w.catalog = 'pg_default_acl'::regclass AND oid = w.id

    -- Of any other object, only enough to say what cannot be followed, and to see whether the target has it.
    UNION ALL SELECT 'other', i.type || ' ' || i.identity, 0, 0, NULL, NULL, 0, 0,
        to_jsonb(pg_identify_object_as_address(w.catalog, w.id, 0))
    FROM pg_identify_object(w.catalog, w.id, 0) i
    WHERE w.catalog <> ALL ('{pg_namespace, pg_extension, pg_class, pg_constraint, pg_trigger, pg_rewrite, pg_policy,
            pg_statistic_ext, pg_type, pg_proc, pg_collation, pg_cast, pg_default_acl}'::regclass[])
        OR w.catalog = 'pg_type'::regclass
            AND EXISTS (SELECT FROM pg_type WHERE oid = w.id AND typtype IN ('b', 'p') AND typcategory <> 'A')
) f(kind, name, namespace, relation, owner, acl, part_catalog, part, details)
