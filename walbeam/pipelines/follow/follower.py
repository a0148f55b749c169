"""The replication pipeline: Read, Dispatch, Plan, Apply. The main stream and each catch-up run one."""

from __future__ import annotations

import threading

from walbeam.errors import WalbeamError
from walbeam.io import spill
from walbeam.io.postgres.connections import Interrupted
from walbeam.io.source import slots
from walbeam.io.source.publications import base_types
from walbeam.io.state.lease import end_backends
from walbeam.io.stream import Stream, StreamPlan
from walbeam.io.target.deadlocks import Watchdog
from walbeam.pipelines.context import Context

_LONG_STREAM = 4  # runs; a shorter transaction is not worth asking the publisher about


class Follower:
    """A stream, and the thread that runs its pipeline. The methods are for the supervising thread."""

    def __init__(self, context: Context, plan: StreamPlan, name: str) -> None:
        self.error: BaseException | None = None
        self.waits: list[str] = []
        self.ended = False
        self._context = context
        self._name = name
        work = context.rewrite
        self._types = base_types(context.source) if work else {}
        slots.free_slot(context.source, plan.slot)
        self.stream = Stream(plan, context.dialer)
        try:  # only now, since no one else can move a slot that is being read
            slots.check_slot(context.source, plan.slot, plan.position, plan.way_out)
        except BaseException:
            self.stream.confirm_limit = 0
            self.stream.close()
            raise
        if work and work.change_log:
            from walbeam.io.changelog.outbox import Recorder

            recorder, applier = Recorder(plan.subscription.name, plan.slot, self._types), self.stream.applier
            applier.after_section, applier.before_commit = recorder.after_section, recorder.before_commit
        self._watchdog = Watchdog(context.store, lambda xid: slots.fate_of(context.source, xid))
        self._thread = threading.Thread(target=self._follow, name=name, daemon=True)

    def start(self) -> None:
        self.stream.start()
        self._thread.start()

    def watch(self) -> None:
        try:
            self.waits = self._watchdog.inspect(self.stream.applier.lanes)
        except WalbeamError as error:
            self.stream.fail(error)
        for xid, held in list(self.stream.router.open.items()):
            if held.runs > _LONG_STREAM and held.writer is None and not held.committed:
                held.committed = slots.fate_of(self._context.source, xid) == "committed"

    def interrupt(self) -> None:
        self.stream.fail(Interrupted("stopped"))

    def close(self) -> None:
        """After this, the stored position is final, and nothing of the stream holds a lock or a file."""
        self.interrupt()
        if self._thread.ident:
            self._thread.join()
        else:
            self.stream.close()
        spill.remove_matching(self.stream.spill_prefix)
        end_backends(self._context.store.connection, self.stream.backends)

    def _follow(self) -> None:
        stream = self.stream
        try:
            try:
                from walbeam.pipelines import graphs

                graphs.follow(self._context, self._name, stream, self._types)
            except Exception as error:
                stream.fail(error)
            stream.finish()
        except BaseException as error:
            self.error = None if isinstance(error, Interrupted) else error
        finally:
            stream.close()
            self.ended = True
            self._context.wake.set()
