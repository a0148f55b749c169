-- A database's own objects, but none that is an internal part of another. $1 asks for their definitions as well, which
-- takes a brief lock on each table. $2 lists large objects to give instead.
WITH listed(catalog, oid, relation, owner, acl, acl_kind, definition) AS NOT MATERIALIZED (
    SELECT tableoid, oid, 0::oid, nspowner, nspacl, 'n', NULL::text FROM pg_namespace
    WHERE NOT starts_with(nspname, 'pg_') AND nspname NOT IN ('information_schema', 'walbeam', 'walbeam_ddl')
    UNION ALL SELECT tableoid, oid, oid, relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END,
        CASE WHEN $1 AND relkind IN ('v', 'm') THEN concat(
            (SELECT 'WITH (' || string_agg(o, ', ' ORDER BY o) || ')' FROM unnest(reloptions) o WHERE relkind = 'v'),
            pg_get_viewdef(oid)) END
    FROM pg_class WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'S') AND oid >= 16384 AND relpersistence <> 't'
    UNION ALL SELECT c.tableoid, c.oid, indrelid, NULL, NULL, NULL, CASE WHEN $1 THEN
        concat(CASE WHEN indisunique THEN 'UNIQUE ' END, substring(pg_get_indexdef(c.oid) FROM ' (USING .*)')) END
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE (indisvalid OR relkind = 'I') AND c.oid >= 16384 AND relpersistence <> 't'
    UNION ALL SELECT tableoid, oid, 0, typowner, typacl, 'T', CASE WHEN $1 AND typtype = 'd' THEN concat(
        format_type(typbasetype, typtypmod), ' DEFAULT ' || pg_get_expr(typdefaultbin, 0),
        CASE WHEN typnotnull THEN ' NOT NULL' END) END
    FROM pg_type WHERE typisdefined
    UNION ALL SELECT tableoid, oid, 0, proowner, proacl, 'f',
        CASE WHEN $1 AND prokind <> 'a' THEN pg_get_functiondef(oid) END
    FROM pg_proc
    -- NOT NULL is a constraint only in newer versions. A foreign key's copies for partitions have other names there.
    UNION ALL SELECT tableoid, oid, conrelid, NULL, NULL, NULL, CASE WHEN $1 THEN pg_get_constraintdef(oid) END
    FROM pg_constraint WHERE contype NOT IN ('n', 't') AND (contype <> 'f' OR conparentid = 0)
    UNION ALL SELECT tableoid, oid, adrelid, NULL, NULL, NULL, NULL FROM pg_attrdef
    UNION ALL SELECT tableoid, oid, tgrelid, NULL, NULL, NULL,
        CASE WHEN $1 THEN concat(pg_get_triggerdef(oid), CASE tgenabled WHEN 'D' THEN ' (disabled)' END) END
    FROM pg_trigger WHERE NOT tgisinternal AND tgparentid = 0
    UNION ALL SELECT tableoid, oid, ev_class, NULL, NULL, NULL, CASE WHEN $1 THEN pg_get_ruledef(oid) END
    FROM pg_rewrite
    UNION ALL SELECT tableoid, oid, polrelid, NULL, NULL, NULL, CASE WHEN $1 THEN concat(
        CASE WHEN NOT polpermissive THEN 'AS RESTRICTIVE ' END, 'FOR ',
        CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE'
            ELSE 'ALL' END,
        (SELECT ' TO ' || string_agg(quote_ident(rolname), ', ' ORDER BY rolname) FROM pg_roles r
         WHERE r.oid = ANY (polroles)),
        ' USING (' || pg_get_expr(polqual, polrelid) || ')',
        ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')') END
    FROM pg_policy
    UNION ALL SELECT tableoid, oid, stxrelid, stxowner, NULL, NULL, NULL FROM pg_statistic_ext
    UNION ALL SELECT tableoid, oid, 0, lanowner, lanacl, CASE WHEN lanpltrusted THEN 'l' END, NULL FROM pg_language
    UNION ALL SELECT tableoid, oid, 0, fdwowner, fdwacl, 'F', NULL FROM pg_foreign_data_wrapper
    UNION ALL SELECT tableoid, oid, 0, srvowner, srvacl, 'S', NULL FROM pg_foreign_server
    UNION ALL SELECT tableoid, oid, 0, owner, NULL, NULL, NULL FROM (
        SELECT tableoid, oid, collowner FROM pg_collation
        UNION ALL SELECT tableoid, oid, conowner FROM pg_conversion
        UNION ALL SELECT tableoid, oid, oprowner FROM pg_operator WHERE oprcode <> 0
        UNION ALL SELECT tableoid, oid, opcowner FROM pg_opclass
        UNION ALL SELECT tableoid, oid, opfowner FROM pg_opfamily
        UNION ALL SELECT tableoid, oid, dictowner FROM pg_ts_dict
        UNION ALL SELECT tableoid, oid, cfgowner FROM pg_ts_config
        UNION ALL SELECT tableoid, oid, evtowner FROM pg_event_trigger WHERE NOT starts_with(evtname, 'walbeam_ddl_')
        UNION ALL SELECT tableoid, oid, NULL FROM pg_extension
        UNION ALL SELECT tableoid, oid, NULL FROM pg_cast
        UNION ALL SELECT tableoid, oid, NULL FROM pg_transform
        UNION ALL SELECT tableoid, oid, NULL FROM pg_am
        UNION ALL SELECT tableoid, oid, NULL FROM pg_ts_parser
        UNION ALL SELECT tableoid, oid, NULL FROM pg_ts_template
        UNION ALL SELECT tableoid, oid, NULL FROM pg_default_acl
    ) simple(tableoid, oid, owner)
), chosen AS (
    SELECT l.*, member.objid IS NOT NULL AS in_extension FROM listed l
    LEFT JOIN pg_depend member ON (member.classid, member.objid, member.deptype) = (catalog, l.oid, 'e')
    WHERE $2::oid[] IS NULL AND (l.oid >= 16384 OR acl_kind = 'n')
        AND NOT EXISTS (  -- a partitioned table depends on its own key columns, and an identity's sequence has grants
            SELECT FROM pg_depend WHERE (classid, objid, objsubid, deptype) = (catalog, l.oid, 0, 'i')
                AND refobjid <> objid AND acl_kind IS DISTINCT FROM 's')
        AND (catalog, l.oid) NOT IN (SELECT tableoid, oid FROM pg_proc WHERE pronamespace IN (
            SELECT oid FROM pg_namespace WHERE nspname IN ('walbeam', 'walbeam_ddl')))
        AND relation NOT IN (
            SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE starts_with(nspname, 'pg_') OR nspname IN ('information_schema', 'walbeam', 'walbeam_ddl'))
        AND (relation = l.oid OR relation NOT IN (
            SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e'))
    UNION ALL SELECT 'pg_largeobject'::regclass, oid, 0, lomowner, lomacl, 'L', NULL, false
    FROM pg_largeobject_metadata WHERE oid = ANY ($2)
)
SELECT catalog, o.oid, type, identity, relation, pg_get_userbyid(owner), in_extension, definition,
    (SELECT json_object_agg(coalesce(attname, ''), description) FROM pg_description
     LEFT JOIN pg_attribute ON (attrelid, attnum) = (relation, objsubid) AND objsubid > 0
     WHERE (objoid, classoid) = (o.oid, catalog)),
    CASE WHEN acl_kind IS NOT NULL THEN (
        SELECT coalesce(json_agg(json_build_array(
            CASE g.grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(g.grantee) END, privilege_type, is_grantable,
            attname, pg_get_userbyid(g.grantor)) ORDER BY attnum, ordinality), '[]')
        FROM (
            SELECT 0::int2, ''::name, coalesce(acl, acldefault(acl_kind::"char", owner))
            UNION ALL SELECT attnum, attname, attacl FROM pg_attribute
            WHERE attrelid = relation AND attacl IS NOT NULL AND NOT attisdropped
        ) acls(attnum, attname, items), aclexplode(nullif(items, '{}')) WITH ORDINALITY g) END,
    acl IS DISTINCT FROM (SELECT initprivs FROM pg_init_privs WHERE (objoid, classoid, objsubid) = (o.oid, catalog, 0))
FROM chosen o, pg_identify_object(catalog, o.oid, 0)
WHERE identity IS NOT NULL AND coalesce(schema, '') !~ '^(pg_temp_.*|information_schema|walbeam)$'
ORDER BY acl_kind IS DISTINCT FROM 'n', acl_kind IS NOT DISTINCT FROM 's', o.oid
