# The public names. `chimera.lazy` reads these lines too.
from chimera.cluster.jobs import Job as Job
from chimera.cluster.jobs import LostError as LostError
from chimera.cluster.jobs import Result as Result
from chimera.cluster.mapping import map as map
from chimera.cluster.sandbox import RemoteSandbox as RemoteSandbox
