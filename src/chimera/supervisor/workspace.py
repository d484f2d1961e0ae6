"""A supervisor's workspace: opening it, storing the policy, and keeping or discarding it."""

import os
import time
from collections.abc import Callable

from chimera import paths, text
from chimera.isolation.spec import SandboxSpec
from chimera.linux import host
from chimera.policy import secrets
from chimera.policy.options import Policy, Settings
from chimera.policy.visibility import project
from chimera.supervisor import grants
from chimera.workspace import store
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.whiteouts import new_whiteout


class OwnedWorkspace:
    """It is locked from `open` or `begin` to `close`. A new one is discarded unless it is kept."""

    def __init__(self, settings: Settings, say: Callable[[str], None], progress: Progress) -> None:
        self._settings, self._say, self._progress = settings, say, progress
        self.store = store.Store()
        self._directory: store.WorkspaceDir | None = None
        self._before: Manifest | None = None
        """As it was before this start."""
        self._is_wanted = self._was_lent = False
        self.kept_id: str | None = None
        """Set once it is sure to stay with a run's work in it."""

    @property
    def id(self) -> str | None:
        return self._directory.id if self._directory else None

    @property
    def directory(self) -> store.WorkspaceDir:
        assert self._directory
        return self._directory

    @property
    def is_new(self) -> bool:
        return self._before is None

    def open(self) -> None:
        """Before each start: lock the workspace that there is, if any, and repair it."""
        settings, self._before = self._settings, None
        if self._directory:
            self._reopen(self._directory)
        elif settings.workspace is not None:
            self._directory = self.store.open(settings.workspace)
            self._lock(self._directory)
        elif settings.from_ is not None:
            self._directory = self._copy_of(settings.from_)
        else:
            return
        directory = self._directory
        if directory.manifest.entries:
            from chimera.workspace.bases import unchanged

            unchanged.drop(directory)
        self._progress.end()
        self._before = directory.manifest
        if directory.manifest.suspect:
            self._say(f"the machine went down before workspace {directory.id} was safely on disk")

    def _lock(self, directory: store.WorkspaceDir) -> None:
        directory.lock()
        directory.refuse_unfinished()
        if directory.needs_recovery():
            from chimera.workspace import view

            with view.locked(directory, "recover", self._progress):
                pass

    def _reopen(self, directory: store.WorkspaceDir) -> None:
        """The client that it was lent to may have died at any step."""
        from chimera.workspace.apply import proposal
        from chimera.workspace.bases import unchanged

        with proposal.recovered(directory, SILENT, self._say):
            unchanged.drop(directory)

    def _copy_of(self, reference: str) -> store.WorkspaceDir:
        from chimera import remote
        from chimera.workspace import manage

        if remote.is_outside(self.store, reference):
            from chimera.remote import sources

            return sources.start_from(self.store, reference, self._progress, self._say)
        with self.store.open(reference) as source:
            return manage.branch(source, None, self._progress)

    def combine(self, asked: Policy) -> tuple[Policy, tuple[bytes, ...]]:
        """The stored policy with `asked` on top, and the stored --ro paths that are missing."""
        if self._before is None:
            return asked, ()
        stored, warnings = grants.still_valid(self._before.policy)
        policy = stored.plus(asked)
        warnings += grants.inherited(asked, policy)
        dormant = grants.dormant(self._before.policy, policy)
        warnings += [
            f"the secret in --env {name} was not stored; give --env {name}=VALUE again"
            for name in map(text.quote, self._not_given_again())
        ]
        for warning in warnings:
            self._say(warning)
        return policy, dormant

    def _not_given_again(self) -> list[bytes]:
        given = {entry.partition(b"=")[0] for entry in self._settings.policy.env}
        return [name for name in self._before.unstored if name not in given] if self._before else []

    def project(self, cwd: bytes) -> bytes:
        """A workspace keeps to the project that it began in, unless an import chose that."""
        before, home = self._before, host.home()
        if before is None or before.foreign:
            return self._settings.project or project.find(cwd, home)
        return before.cwd if paths.within(home, before.project) else before.project

    def begin(
        self,
        spec: SandboxSpec,
        command: tuple[bytes, ...],
        dormant: tuple[bytes, ...],
        whiteout_format: str,
    ) -> store.WorkspaceDir:
        """Write this start's manifest, into a new workspace if there is none."""
        before, policy = self._before, spec.policy
        manifest = before or Manifest(
            created=time.time(),
            cwd=spec.cwd,
            project=project.find(spec.cwd, spec.home),
            home=spec.home,
            command=(),
            policy=policy,
        )
        if not before and whiteout_format != manifest.whiteout_format:
            # ext4 writes a file out as soon as it replaces another, so the first should be right.
            manifest = manifest._replace(whiteout_format=whiteout_format, whiteout=new_whiteout())
        stored_env, unstored = secrets.storable(policy.env)
        manifest = manifest._replace(
            command=secrets.concealed(command, secrets.given_secrets(policy.env, os.environb)),
            policy=policy._replace(ro=policy.ro + dormant, record=None, env=stored_env),
            unstored=(*self._not_given_again(), *unstored),
            name=self._settings.name or manifest.name,
            hidden=spec.hidden.protected,
            closed=tuple(sorted(spec.hidden.visibility.closed)),
            shown=tuple(sorted(spec.hidden.visibility.shown)),
            began=time.time_ns(),
            boot=host.boot_id(),
        )
        if self._directory:
            # A manifest that a power cut tore would take the earlier runs' work with it.
            self._directory.save(manifest, sync=not self._settings.rm)
        else:
            self._directory = self.store.create(manifest)
        return self._directory

    def keep(self) -> None:
        """It may hold work now. Only --rm still discards it."""
        self._is_wanted = True

    @property
    def is_wanted(self) -> bool:
        return self._is_wanted

    def keep_for_restart(self) -> None:
        self._was_lent = True
        self.directory.keep_socket()
        self.kept_id = None if self._settings.rm else self.id

    def discard_unless_kept(self) -> bool:
        """At the sandbox's end. Returns whether the workspace is gone."""
        directory, rm = self.directory, self._settings.rm
        if rm and self._was_lent and (directory.unfinished() or directory.has(store.RESCUED)):
            self._say(f"workspace {directory.id} is kept, since it holds files of the host's")
        elif rm or not (self._is_wanted or self._settings.workspace is not None):
            directory.discard()
            return True
        elif self._is_wanted:
            self.kept_id = self.id
        return False

    def restore_manifest(self) -> None:
        """Options that could not be met are not stored. The whiteouts may have been converted."""
        if self._before and (now := self.directory.manifest) is not self._before:
            self.directory.save(
                self._before._replace(whiteout_format=now.whiteout_format, whiteout=now.whiteout)
            )

    def abandon(self) -> None:
        """A start has failed."""
        if self._directory and not self.discard_unless_kept():
            self.restore_manifest()

    def flush(self, began: int) -> None:
        """Have it reach the disk. A new workspace with no changes holds nothing to lose."""
        if self.kept_id and (self._before or self.directory.manifest.entries):
            from chimera.workspace import durability

            durability.flush(self.directory, began)

    def close(self) -> None:
        if self._directory:
            self._directory.close()
