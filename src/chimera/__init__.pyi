# The public names. `chimera.lazy` reads these lines too.
from chimera.api.apply import Applied as Applied
from chimera.api.async_process import AsyncProcess as AsyncProcess
from chimera.api.async_sandbox import AsyncSandbox as AsyncSandbox
from chimera.api.change import Change as Change
from chimera.api.pool import Pool as Pool
from chimera.api.process import Process as Process
from chimera.api.sandbox import Sandbox as Sandbox
from chimera.api.workspace import Workspace as Workspace
from chimera.errors import ChimeraError as ChimeraError
from chimera.errors import ConflictError as ConflictError
from chimera.supervisor.asking import Denial as Denial
from chimera.syscalls import SystemCall as SystemCall
from chimera.syscalls import SystemCalls as SystemCalls
from chimera.syscalls import host_syscall as host_syscall

__version__: str
