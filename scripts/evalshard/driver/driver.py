"""Takes one command through a run: opens or drafts it, starts it and concludes it. Knows nothing of Snakemake."""

import contextlib
import os
import shlex
import signal
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from evalshard import report
from evalshard.driver import advice, deciding, freeze, handover, preview, reopen, resume, reuse, revise, terminal
from evalshard.driver.display import Display
from evalshard.driver.policy import RunPolicy
from evalshard.driver.watch import Watcher
from evalshard.evidence.audit import Audit
from evalshard.evidence.collect import Collected, collect
from evalshard.evidence.identities import out_of_date
from evalshard.lifecycle import conditions
from evalshard.lifecycle.inputs import deleted_match
from evalshard.lifecycle.lifecycle import Lifecycle
from evalshard.lifecycle.readiness import Obstacle
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.model import assets, snapshot
from evalshard.model.layout import Layout
from evalshard.model.receipts import ChangeNoticed, HaltRequested
from evalshard.placement import planner
from evalshard.placement.network import NetworkObstacle
from evalshard.placement.site import save_site, saved_site
from evalshard.report import summary
from evalshard.scores.standing import with_splits_checked
from evalshard.state.run import Run, take_lock
from evalshard.support import git
from evalshard.support.errors import UserError, abbreviate, explain, say
from evalshard.support.locks import Lease


class Driver:
    def __init__(self, policy: RunPolicy, *, dry_run: bool = False) -> None:
        """Plan a new run in memory, or open an existing one. Except in a dry run, lock it and prepare to resume."""
        self.policy = policy
        self.request = request = policy.request
        self.lifecycle: Lifecycle | None = None
        self.display: Display | None = None
        check = request.site.network_check
        self.obstacles: list[Obstacle] = [NetworkObstacle(check, request.site.pools, request.workdir)] if check else []
        self._draft: freeze.Draft | None = None
        self._audit: tuple[str, Audit] | None = None
        self._started = False
        self._watcher: Watcher | None = None
        if request.config.watch and any(pool.RUN_BY_SNAKEMAKE for pool in request.site.pools.values()):
            raise UserError(
                "a stock executor cannot `watch`, since Snakemake fixes its jobs at the start; use a profile"
            )
        self._ending = threading.Lock()
        self._changes: list[ChangeNoticed] = []
        # What the command's revision does, if it makes one.
        self._revision_lines: list[str] = []
        root, data, manifest = policy.locate()
        layout = Layout(root)
        if manifest and not layout.is_begun:
            if request.config.redo:
                raise UserError(f"{root} has no run yet, so there is nothing to redo; leave out redo")
            self._draft = freeze.draft(request, manifest, root)
            self.run = self._draft.run
            deciding.admit(self.run, request)
            policy.admit(self.run, self.run.plan)
            return
        if not dry_run and not Lease(layout.lock).take():
            self._take_over(layout, data)
        self.run = Run.open(root)
        self._resume(data, dry_run)

    def _take_over(self, layout: Layout, manifest: bytes | None) -> None:
        """Replace the run's driver if this command changes the run. Otherwise refuse to be a second driver."""
        self.run = Run.open(layout.root)
        if handover.is_possible(self.run, self.request):
            # Try the change first, so that a mistake in it leaves the other driver at work.
            self._resume(manifest, dry_run=True)
        if self._revision_lines:
            say(f"Taking over {layout.root} and its jobs from the driver that runs it ({Lease(layout.lock).holder}).")
            handover.ask_driver_to_end(Run.open(layout.root), HaltRequested(handover=True))
            self._revision_lines = []
        take_lock(layout)

    def _resume(self, manifest: bytes | None, dry_run: bool) -> None:
        run, request = self.run, self.request
        if not dry_run:
            self._keep_pools_with_live_jobs()
            self.catch_signals()
        stored, replanned = run.plan, resume.replan(run, request)
        self.policy.identify(run)
        resume.require_same(run, request, manifest)
        self._changes = resume.changes(run, request)
        found = None if dry_run else reopen.restore(run)
        self._audit = (run.ledger.chain, found) if found else None
        run.use(replanned)
        proposal, after = revise.propose(run, request, manifest, reopen.lost_rows(run, found) if found else ())
        if request.config.table and not request.config.watch:
            freeze.checked_table(request.config.table, after.all_rows.values())
        deciding.admit(after, request)
        self.policy.admit(after, after.plan)
        if found is None:
            self.run = after
            if proposal:
                after.history.apply(proposal.receipt, run.ledger.chain)
        else:
            if replanned != stored:
                run.save(replanned)
            if proposal:
                revise.commit(run, request, proposal)
            reopen.reconcile(run, found)
            deciding.open_decision(run, request)
        if proposal:
            self._revision_lines = list(revise.describe(self.run, request, proposal))
        if found:
            revise.tidy_up(run, request)

    def _keep_pools_with_live_jobs(self) -> None:
        """Put back any pool that has left the site but still has live jobs, so that they are adopted."""
        pools = self.request.site.pools
        for name in {attempt.opened.pool for attempt in self.run.history.live_attempts()} - pools.keys():
            pools[name] = replace(saved_site(self.run.layout).pools[name], provides=())

    def preview(self) -> list[str]:
        run, site = self.run, self.request.site
        lines = [*(change.reason for change in self._changes), *self._revision_lines]
        if not self._draft:
            lines.append(f"resuming {run.layout.root}: {len(run.history.accepted_attempt):,} rows have a result")
        lines += preview.rendered_lines(run, self.request.config, site)
        lines += preview.shard_lines(run, site)
        lines += preview.placement_lines(run, site)
        lines += self.policy.preview(run)
        if outdated := out_of_date(run):
            lines.append(advice.after_changes(run, self.request, outdated))
        return lines

    def start(self) -> None:
        """Freeze a new run, and get it or a resumed one ready for its shards."""
        if self._started:
            return
        self._started = True
        run, request = self.run, self.request
        for line in (*(change.reason for change in self._changes), *self._revision_lines):
            say(line)
        planner.account(run.plan, run.rows)
        if self._draft:
            freeze.claim_root(run.layout)
            take_lock(run.layout)
            freeze.freeze(request, self._draft)
            deciding.open_decision(run, request)
        self.obstacles += self.policy.enter(run)
        if self._draft or request.config.watch or any(shard_id not in run.history.published for shard_id in run.shards):
            self._begin_work()
            terminal.outlive(run.layout.driver_log)
            stop = shlex.join(["evalshard", "stop", str(run.layout.root)])
            say(f"If this terminal closes, the run goes on and prints to {run.layout.driver_log}. To end it: {stop}")
        else:
            say(f"Nothing to run: every row of {run.layout.root} has its outcome. A new run needs another run_root.")
            if any(change.subject == "code" for change in self._changes) and advice.can_redo(run, request):
                say(advice.after_code_change(request))
        self._draft = None
        reopen.publish_unplaced(run)
        for line in preview.placement_lines(run, request.site):
            say(line)

    def _begin_work(self) -> None:
        """Save the current site, code changes and assets. A command with nothing to run skips this."""
        run, site = self.run, self.request.site
        save_site(run.layout, site)
        for view in run.by_code().values():
            snapshot.wake(view.layout)
            snapshot.relink(view.layout, view.plan.code)
        recorded = {receipt.reason for receipt in run.history.changes if receipt.subject == "code"}
        if unrecorded := [change for change in self._changes if change.reason not in recorded]:
            run.ledger.append(*unrecorded)
        frozen = assets.freeze(run.plan.assets, Path(run.plan.code.workdir), run.plan.assets)
        # Record the stock pool again, since its executor was not known when the plan was made.
        stock = {name: each for name, each in freeze.pool_records(site).items() if each.backend == "stock"}
        run.save(replace(run.plan, state="running", assets=frozen, pools=run.plan.pools | stock))
        reuse.take_over(run, self.request.config)
        conditions.look(run, site.pools, starting=True)

    def serve(self, shard_ids: Iterable[str]) -> Lifecycle:
        """Start the lifecycle, which runs these shards as their producers finish, and any others that it is offered."""
        self.start()
        self.display = Display(self.run)
        config, site = self.request.config, self.request.site
        settings = LifecycleSettings(
            config, site, self.obstacles, self.policy.environ, tell=self.display.tell, allowance=self.policy.allowance
        )
        self.lifecycle = Lifecycle(self.run, settings)
        # Start the threads first: an interrupt needs them to stop the local jobs that were adopted.
        self.lifecycle.serve(self._fail, on_stop=self._end_on_request)
        for view in self.run.by_code().values():
            threading.Thread(target=snapshot.Linker(view.layout, view.plan.code).keep_up, daemon=True).start()
        self.lifecycle.want(shard_ids)
        if config.watch:
            self._watcher = Watcher(self.run, self.request, self.lifecycle, self.display.tell)
            self.lifecycle.start_thread("watch", self._watcher.watch)
        return self.lifecycle

    def catch_signals(self) -> None:
        def handle(number: int, _frame: object) -> None:
            if self.lifecycle is None:
                self.interrupt(number)
            # In a thread, because the interrupted code may hold a lock that the pools' threads need.
            threading.Thread(target=self.interrupt, args=(number,)).start()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handle)

    def interrupt(self, number: int) -> None:
        """Stop local jobs, leave remote ones running, and exit at once. That is safe, since a run survives any kill."""
        if not self._ending.acquire(blocking=False):
            return
        pools = self.request.site.pools
        try:
            if self.display:
                self.display.close()
            if self.lifecycle:
                outcome = self.lifecycle.halt(remote_too=False)
            else:
                settings = LifecycleSettings(self.request.config, self.request.site)
                adopter = Lifecycle(self.run, settings, self.run.live_shards)
                outcome = adopter.halt(remote_too=False, on_error=self._fail)
            stop = shlex.join(["evalshard", "stop", str(self.run.layout.root)])
            if all(pool.is_local for pool in pools.values()):
                say(f"Interrupted: {outcome}.")
            elif self.run.is_asked_to_stop:
                say(f"Interrupted: {outcome}. `evalshard stop` is ending any remote jobs.")
            else:
                say(f"Interrupted: {outcome}. To end remote jobs too: {stop}")
            say(f"To resume:\n  {advice.command_line(self.request)}")
        finally:
            Lease.release_all()
            os._exit(128 + number)

    def _end_on_request(self) -> None:
        if not self.run.is_asked_to_hand_over:
            self.interrupt(signal.SIGTERM)
        elif self._ending.acquire(blocking=False):
            try:
                if self.display:
                    self.display.close()
                follow = shlex.join(["evalshard", "status", str(self.run.layout.root), "--watch"])
                say(f"A newer command takes over this run and will give its verdict. To follow it:\n  {follow}")
            finally:
                Lease.release_all()
                # Not 0, which a script would take for a run that has passed.
                os._exit(1)

    def _fail(self, error: Exception) -> None:
        try:
            if self.display:
                self.display.close()
            if not self.run.layout.plan.exists():
                say(f"evalshard: {advice.after_deletion(self.run)}")
                return
            if not isinstance(error, UserError | OSError):
                traceback.print_exception(error)
            say(f"evalshard: {explain(error)}")
            say(f"Jobs keep running. To resume:\n  {advice.command_line(self.request)}")
        finally:
            Lease.release_all()
            os._exit(1)

    def conclude(self) -> Collected:
        """Verify everything once more, and write the reports. A watch ends first."""
        self.start()
        if self.request.config.watch and not self.lifecycle:
            self.serve(())
        if self._watcher:
            self._watcher.ended.wait()
            self._watcher.publish_what_is_left()
        if self.display:
            self.display.close()
        conditions.look(self.run, self.request.site.pools, starting=False)
        collected = conclude(self.run, self._audit)
        self.policy.conclude(collected)
        failed = [row.id for row in self.run.rows.values() if collected.states[row.id] == "failed" and not row.optional]
        if gone := [each for each in failed if deleted_match(self.run.rows[each])]:
            say(f"The match of {abbreviate(gone)} has been deleted, perhaps before its turn.")
        if failed:
            say("\n".join(advice.after_failure(self.run, self.request, failed)))
        if outdated := collected.collection.out_of_date:
            say(advice.after_changes(self.run, self.request, outdated))
        return collected


def conclude(run: Run, earlier: tuple[str, Audit] | None = None) -> Collected:
    """Audit the run and write its reports. An `earlier` audit is used if the ledger has not grown since."""
    run.ledger.refresh()
    deciding.record_answer(run)
    for view in run.by_code().values():
        git.unpin(view.layout.snapshot)
    collected = collect(
        run,
        earlier[1]
        if earlier and earlier[0] == run.ledger.chain
        else reopen.restore(run, earlier[1] if earlier else None),
    )
    collected = with_splits_checked(collected)
    report.write(collected)
    for line in summary.terminal_lines(collected):
        say(line)
    if run.layout.scores.exists() and run.has_scores:
        say(f"To see the scores: {shlex.join(['evalshard', 'scores', str(run.layout.root)])}")
    say(f"Report: {run.layout.html}")
    # A snapshot in which a row has changed a file keeps all of its own, as evidence.
    if run.watches_code and not (run.history.live_attempts() or any(collected.collection.snapshot_leftovers.values())):
        for view in filter(lambda view: view.has_listing, run.by_code().values()):
            with contextlib.suppress(OSError):  # It only saves space, and must not cost the run its verdict.
                snapshot.rest(view.layout, view.plan.code)
    return collected
