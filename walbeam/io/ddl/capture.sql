-- What --follow-ddl installs on the publisher. Each schema change becomes a logical message in its own transaction.
DROP FUNCTION IF EXISTS walbeam_ddl.capture() CASCADE;
DROP SCHEMA IF EXISTS walbeam_ddl CASCADE;
CREATE SCHEMA walbeam_ddl;

-- Any role can emit a message, so these are signed. No publication sends a materialized view or an unlogged table.
CREATE MATERIALIZED VIEW walbeam_ddl."Key" AS SELECT sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())) AS key;
CREATE UNLOGGED TABLE walbeam_ddl."Probe" ();

-- Only a written row shows the current subtransaction's id and command number.
CREATE FUNCTION walbeam_ddl.probe(OUT subxid int8, OUT command int8) LANGUAGE plpgsql SET enable_seqscan = off AS $body$
DECLARE place tid;
BEGIN
    INSERT INTO walbeam_ddl."Probe" DEFAULT VALUES RETURNING ctid, xmin::text, cmin::text INTO place, subxid, command;
    DELETE FROM walbeam_ddl."Probe" WHERE ctid = place;
END $body$;

-- Whether this transaction has written a row that it sees. It then holds the row until it ends.
CREATE FUNCTION walbeam_ddl.is_own(written xid, newest int8) RETURNS boolean LANGUAGE sql AS $body$
    SELECT CASE WHEN ((written::text::int8 - pg_current_xact_id()::text::int8) & 4294967295)
            <= ((newest - pg_current_xact_id()::text::int8) & 4294967295)
        THEN pg_xact_status((pg_current_xact_id()::text::int8
            + ((written::text::int8 - pg_current_xact_id()::text::int8) & 4294967295))::text::xid8) = 'in progress'
        ELSE false END
$body$;

-- pgoutput names only the top transaction, so the message says which savepoint's rollback undoes it.
CREATE FUNCTION walbeam_ddl.emit(content jsonb) RETURNS void LANGUAGE plpgsql AS $body$
DECLARE
    signed bytea := int4send(pg_current_xact_id()::text::int8::bit(32)::int4)
        || int4send((walbeam_ddl.probe()).subxid::bit(32)::int4) || convert_to(content::text, 'UTF8');
BEGIN
    PERFORM pg_logical_emit_message(true, 'walbeam_ddl', sha256(key || sha256(key || signed)) || signed)
    FROM walbeam_ddl."Key";
    -- Decoding sorts a message by where it ends, so it could swap places with another subtransaction's next change.
    PERFORM pg_logical_emit_message(true, 'walbeam_ddl', '');
END $body$;

-- For each publication that sends a table's rows, the table in whose name it does so; 0 for the partitions' own.
CREATE FUNCTION walbeam_ddl.published_as(relation oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN (SELECT jsonb_object_agg(pubname,
            CASE WHEN pubviaroot THEN top.oid WHEN own.relkind = 'r' THEN own.oid ELSE 0 END::int8)
        FROM pg_class own, pg_publication p, LATERAL (
            SELECT c.oid FROM (
                SELECT relation, 0 UNION SELECT * FROM pg_partition_ancestors(relation) WITH ORDINALITY) a(id, height)
            JOIN pg_class c ON c.oid = a.id
            WHERE puballtables OR EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = c.oid AND prpubid = p.oid)
                /* schemas */
            ORDER BY height DESC LIMIT 1) top
        WHERE own.oid = relation AND (own.relkind = 'p' OR own.relpersistence = 'p'));
END $body$;

CREATE FUNCTION walbeam_ddl.facts(oid[], oid[], int[]) RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $body$
BEGIN RETURN QUERY
/* facts */;
END $body$;

-- GRANT, REVOKE and DETACH PARTITION do not tell what they touch, so look for the rows that this command has written.
CREATE FUNCTION walbeam_ddl.just_written(kind text, newest int8, OUT catalog oid, OUT id oid) RETURNS SETOF record
LANGUAGE plpgsql SET enable_seqscan = on AS $body$
DECLARE since int8 := coalesce(substring(current_setting('walbeam_ddl.command', true) FROM '^\d{1,10}$'), '0');
BEGIN
    RETURN QUERY SELECT r.catalog, r.id FROM (
        SELECT tableoid, oid, xmin, cmin FROM pg_class
        WHERE kind IN ('TABLE', 'SEQUENCE') AND relkind NOT IN ('i', 't') AND age(xmin) <= 0
        UNION ALL SELECT 'pg_class'::regclass, attrelid, xmin, cmin FROM pg_attribute
        WHERE kind = 'COLUMN' AND age(xmin) <= 0
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_proc
        WHERE kind IN ('FUNCTION', 'PROCEDURE', 'ROUTINE') AND age(xmin) <= 0
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_type WHERE kind IN ('TYPE', 'DOMAIN') AND age(xmin) <= 0
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_namespace WHERE kind = 'SCHEMA' AND age(xmin) <= 0
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_default_acl WHERE kind = 'DEFAULT'
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_language WHERE kind = 'LANGUAGE'
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_foreign_server WHERE kind = 'FOREIGN SERVER'
        UNION ALL SELECT tableoid, oid, xmin, cmin FROM pg_foreign_data_wrapper WHERE kind = 'FOREIGN DATA WRAPPER'
        OFFSET 0
    ) r(catalog, id, written, command) WHERE command::text::int8 >= since AND walbeam_ddl.is_own(written, newest);
END $body$;

CREATE FUNCTION walbeam_ddl.touched(tag text) RETURNS jsonb LANGUAGE plpgsql AS $body$
DECLARE
    newest int8 := (walbeam_ddl.probe()).subxid;
    catalogs oid[]; ids oid[]; numbers int[]; flags jsonb;
BEGIN
    WITH RECURSIVE commands AS (
        SELECT * FROM pg_event_trigger_ddl_commands() WHERE NOT in_extension
    ), named(catalog, id, number, command_tag) AS (
        SELECT classid, objid, objsubid, command_tag FROM commands WHERE objid <> 0 AND classid <> 'pg_default_acl'::regclass
        UNION ALL SELECT j.catalog, j.id, 0, NULL FROM (
            SELECT CASE command_tag WHEN 'ALTER DEFAULT PRIVILEGES' THEN 'DEFAULT' ELSE object_type END
            FROM commands WHERE command_tag IN ('GRANT', 'REVOKE', 'ALTER DEFAULT PRIVILEGES')
            UNION SELECT 'COLUMN' FROM commands WHERE object_type = 'TABLE' AND strpos(current_query(), '(') > 0
            UNION SELECT 'TABLE' FROM commands JOIN pg_class c ON c.oid = objid
            WHERE command_tag = 'ALTER TABLE' AND relkind = 'p'
        ) k(kind), walbeam_ddl.just_written(kind, newest) j
    ), direct AS (  -- a composite type is known by its relation
        SELECT CASE WHEN typrelid <> 0 THEN 'pg_class'::regclass ELSE catalog END::oid AS catalog,
            coalesce(nullif(typrelid, 0), id) AS id, number, command_tag
        FROM named LEFT JOIN pg_type t ON catalog = t.tableoid AND t.oid = id
    ), family(catalog, id) AS (
        SELECT catalog, id FROM direct
        UNION SELECT catalog, indrelid FROM direct JOIN pg_index ON indexrelid = id WHERE catalog = 'pg_class'::regclass
        UNION SELECT 'pg_class'::regclass, conrelid FROM direct JOIN pg_constraint c ON c.oid = id AND catalog = c.tableoid
        UNION SELECT catalog, inhrelid FROM family JOIN pg_inherits ON inhparent = id
        WHERE catalog = 'pg_class'::regclass AND tag NOT IN ('COMMENT', 'GRANT', 'REVOKE')
    ), chosen AS (
        -- Facts of a row that another transaction may change before this one commits would arrive out of order.
        SELECT catalog, id, number, max(command_tag) AS command_tag, bool_or(is_own) AS is_own FROM (
            SELECT *, command_tag IS NULL AS is_own FROM direct
            UNION ALL SELECT p.catalog, p.id, p.number, NULL, true FROM family w, LATERAL (
/* parts */
            ) p(catalog, id, number, written) WHERE age(written) <= 0 AND walbeam_ddl.is_own(written, newest)
            -- DETACH PARTITION CONCURRENTLY adds a check in an earlier transaction.
            UNION ALL SELECT c.tableoid, c.oid, 0, NULL, true FROM direct JOIN pg_constraint c ON conrelid = id
            WHERE command_tag IS NULL AND tag = 'ALTER TABLE' AND contype = 'c' AND coninhcount = 0
        ) found GROUP BY 1, 2, 3
    )
    SELECT array_agg(catalog), array_agg(id), array_agg(number), jsonb_object_agg(
        jsonb_build_array(catalog::int8, id::int8, number)::text,
        jsonb_build_object('command', command_tag, 'is_locked', is_own))
    INTO catalogs, ids, numbers, flags FROM chosen
    WHERE catalog::regclass::text !~ '^pg_(publication|subscription|largeobject)' AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = catalog AND objid = id AND deptype = 'e' OFFSET 0);  -- or it scans them all
    RETURN (SELECT jsonb_agg(f || (flags -> (f ->> 'address')) || CASE f ->> 'kind' WHEN 'table' THEN jsonb_build_object(
            'published_as', walbeam_ddl.published_as((f #>> '{address, 1}')::oid),
            'has_rows', pg_relation_size((f #>> '{address, 1}')::oid) > 0) ELSE '{}' END)
        FROM walbeam_ddl.facts(catalogs, ids, numbers) f
        WHERE coalesce((SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = (f ->> 'table')::oid),
            f ->> 'schema', CASE f ->> 'kind' WHEN 'schema' THEN f ->> 'name' END, '') !~ '^(pg_(?!catalog$)|walbeam(_ddl)?$)');
END $body$;

CREATE FUNCTION walbeam_ddl.capture() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = UTC
SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' SET standard_conforming_strings = on
SET quote_all_identifiers = off SET array_nulls = on SET transform_null_equals = off SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET enable_nestloop = on SET enable_indexscan = on SET max_parallel_workers_per_gather = 0 AS $body$
DECLARE
    part text;
    content jsonb;
BEGIN
    IF TG_EVENT = 'ddl_command_start' THEN
        PERFORM set_config('walbeam_ddl.command', (walbeam_ddl.probe()).command::text, true);
    ELSIF TG_EVENT = 'table_rewrite' THEN  -- 2 and 4 stand for a new column's values and a change of type
        SELECT 'rewritten', to_jsonb(oid::int8) INTO part, content FROM pg_class
        WHERE oid = pg_event_trigger_table_rewrite_oid() AND pg_event_trigger_table_rewrite_reason() & 6 <> 0
            AND relpersistence = 'p' AND pg_relation_size(oid) > 0;
    ELSIF TG_EVENT = 'sql_drop' THEN
        SELECT 'dropped', jsonb_agg(jsonb_build_object('address', ARRAY[classid::int8, objid::int8, objsubid],
            'type', object_type, 'identity', object_identity, 'names', address_names || address_args,
            'is_cascaded', normal))
        INTO part, content FROM pg_event_trigger_dropped_objects()
        WHERE NOT is_temporary AND coalesce(schema_name, '') !~ '^(pg_toast|walbeam(_ddl)?)$';
    ELSIF TG_TAG <> 'REFRESH MATERIALIZED VIEW' AND EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
        WHERE NOT in_extension AND schema_name IS DISTINCT FROM 'pg_temp')
    THEN
        SELECT 'objects', walbeam_ddl.touched(TG_TAG) INTO part, content;
    END IF;
    IF content IS NOT NULL THEN
        PERFORM walbeam_ddl.emit(jsonb_build_object('command', TG_TAG, part, content));
    END IF;
EXCEPTION WHEN OTHERS THEN  -- the application's statement goes on, and the subscribers stop
    BEGIN
        IF TG_EVENT <> 'ddl_command_start' THEN
            PERFORM walbeam_ddl.emit(jsonb_build_object('command', TG_TAG, 'failure', SQLERRM));
        END IF;
    EXCEPTION WHEN OTHERS THEN
        RAISE WARNING 'walbeam could not record this schema change: %', SQLERRM;
    END;
END $body$;

-- Each subscription that uses the triggers has an empty view with its slot's name.
CREATE FUNCTION walbeam_ddl.enlist(slot name) RETURNS bytea LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    IF to_regclass(format('walbeam_ddl.%I', slot)) IS NULL THEN
        EXECUTE format('CREATE VIEW walbeam_ddl.%I AS SELECT', slot);
    END IF;
    RETURN (SELECT key FROM walbeam_ddl."Key");
END $body$;

CREATE FUNCTION walbeam_ddl.leave(slot name) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    EXECUTE format('DROP VIEW IF EXISTS walbeam_ddl.%I', slot);
    IF NOT EXISTS (SELECT FROM pg_class JOIN pg_replication_slots ON slot_name = relname
        WHERE relnamespace = 'walbeam_ddl'::regnamespace)
    THEN
        DROP FUNCTION walbeam_ddl.capture() CASCADE;
        DROP SCHEMA walbeam_ddl CASCADE;
    END IF;
END $body$;

-- Default privileges may have given some of this away.
DO $body$
DECLARE role text;
BEGIN
    FOR role IN SELECT 'PUBLIC' UNION SELECT grantee::regrole::text FROM pg_default_acl, aclexplode(nullif(defaclacl, '{}'))
        WHERE grantee NOT IN (0, defaclrole) AND defaclrole = (SELECT oid FROM pg_roles WHERE rolname = current_user)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA walbeam_ddl FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA walbeam_ddl FROM %1$s;
            REVOKE ALL ON ALL FUNCTIONS IN SCHEMA walbeam_ddl FROM %1$s', role);
    END LOOP;
END $body$;

CREATE EVENT TRIGGER walbeam_ddl_start ON ddl_command_start
    WHEN TAG IN ('GRANT', 'REVOKE', 'ALTER TABLE', 'ALTER DEFAULT PRIVILEGES') EXECUTE FUNCTION walbeam_ddl.capture();
CREATE EVENT TRIGGER walbeam_ddl_rewrite ON table_rewrite EXECUTE FUNCTION walbeam_ddl.capture();
CREATE EVENT TRIGGER walbeam_ddl_drop ON sql_drop EXECUTE FUNCTION walbeam_ddl.capture();
CREATE EVENT TRIGGER walbeam_ddl_end ON ddl_command_end EXECUTE FUNCTION walbeam_ddl.capture();
ALTER EVENT TRIGGER walbeam_ddl_start ENABLE ALWAYS;
ALTER EVENT TRIGGER walbeam_ddl_rewrite ENABLE ALWAYS;
ALTER EVENT TRIGGER walbeam_ddl_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER walbeam_ddl_end ENABLE ALWAYS;
