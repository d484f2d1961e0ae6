"""Where programs usually keep credentials and histories. These are hidden by default."""


def _names(listing: bytes) -> tuple[bytes, ...]:
    """The words of `listing`, in which `%20` stands for a space."""
    return tuple(name.replace(b"%20", b" ") for name in listing.split())


# Each list has credentials, then the data of browsers and mail programs, then histories.
IN_HOME = _names(b"""
    .ssh/id_rsa .ssh/id_dsa .ssh/id_ecdsa .ssh/id_ecdsa_sk .ssh/id_ed25519 .ssh/id_ed25519_sk
    .gnupg/private-keys-v1.d .gnupg/secring.gpg .password-store .pki/nssdb .op .age
    .netrc .authinfo .git-credentials .git-credential-cache .gcm/store .subversion/auth
    .aws .azure .boto .s3cfg .passwd-s3fs .oci .aliyun .bluemix .mc/config.json .gsutil
    .kube .minikube .docker/config.json .terraform.d/credentials.tfrc.json .vault-token
    .pulumi/credentials.json .fly/config.yml .wrangler/config .netlify/config.json .railway
    .cloudflared .ngrok2 .supabase/access-token .sentryclirc .expo/state.json .modal.toml
    .pgpass .my.cnf .mylogin.cnf .snowsql/config .snowflake .dbt/profiles.yml .databrickscfg
    .databricks/token-cache.json .kaggle .huggingface/token .ollama/id_ed25519
    .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials .composer/auth.json
    .m2/settings-security.xml .m2/settings-security4.xml .ivy2/.credentials .sbt/.credentials
    .sbt/1.0/credentials.sbt .lein/credentials.clj .hex/hex.config .pub-cache/credentials.json
    .conda/aau_token .anaconda/keyring .continuum/anaconda-client/tokens .mamba/auth
    .rattler/credentials.json .conan2/credentials.json .vsce .dotnet/corefx/cryptography
    .jupyter/jupyter_server_config.json .jupyter/jupyter_notebook_config.json
    .copilot/config.json .qwen/oauth_creds.json .qwen/.env .continue/.env .msmtprc .fetchmailrc

    .mozilla .librewolf .waterfox .zen .thunderbird
    snap/firefox snap/chromium snap/brave snap/opera snap/vivaldi snap/thunderbird snap/bitwarden
    .var/app/org.mozilla.firefox .var/app/io.gitlab.librewolf-community
    .var/app/org.chromium.Chromium .var/app/com.google.Chrome .var/app/com.brave.Browser
    .var/app/com.microsoft.Edge .var/app/com.opera.Opera .var/app/com.vivaldi.Vivaldi
    .var/app/org.mozilla.Thunderbird .var/app/org.gnome.Evolution .var/app/com.bitwarden.desktop

    .bash_history .zsh_history .zhistory .histfile .sh_history .ash_history .history
    .zsh_sessions .python_history .node_repl_history .irb_history .pry_history .php_history
    .Rhistory .julia/logs/repl_history.jl .ipython/profile_default/history.sqlite .gdb_history
    .psql_history .mysql_history .mariadb_history .sqlite_history .rediscli_history .dbshell
    .duckdb_history .mongodb/mongosh .lesshst .viminfo .npm/_logs
    .aider.input.history .aider.chat.history.md .copilot/session-state .cursor/chats .qwen/tmp
    .continue/sessions .gradle/daemon .vim/viminfo .vim/undo .vim/undodir .vim/swap .vim/backup
    .emacs.d/history .emacs.d/savehist .emacs.d/recentf .emacs.d/eshell/history .emacs.d/backups
    .emacs.d/auto-save-list .emacs.d/undo-tree-history
""")

IN_CONFIG = _names(b"""
    git/credentials gh/hosts.yml hub glab-cli tea gcloud doctl hcloud scw linode-cli openstack
    rclone/rclone.conf containers/auth.json helm/repositories.yaml helm/registry argocd nix/netrc
    opentofu/credentials.tfrc.json .wrangler/config netlify/config.json ngrok stripe kaggle
    configstore/firebase-tools.json configstore/snyk.json
    sops/age age op 1Password Bitwarden Bitwarden%20CLI gopass keepassxc
    pypoetry/auth.toml composer/auth.json gem/credentials dart/pub-credentials.json
    dart/pub-tokens.json binstar cachix coursier/credentials.properties
    github-copilot cursor/auth.json goose/secrets.yaml io.datasette.llm
    Code/User/globalStorage Cursor/User/globalStorage

    mozilla google-chrome google-chrome-beta google-chrome-unstable chromium BraveSoftware
    microsoft-edge vivaldi opera evolution Signal Slack discord

    zsh/.zsh_history zsh/.zhistory nushell/history.txt nushell/history.sqlite3 pgcli/history
    Code/User/History Cursor/User/History Cursor/User/workspaceStorage
""")

IN_DATA = _names(b"""
    keyrings kwalletd python_keyring gopass pki/nssdb uv/credentials gem/credentials
    com.vercel.cli jupyter/runtime jupyter/notebook_secret opencode/auth.json
    opencode/mcp-auth.json amp/secrets.json

    evolution

    fish/fish_history zsh/history atuin mcfly xonsh/history_json nano/search_history
    powershell/PSReadLine nvim/shada nvim/undo nvim/swap nvim/backup
    opencode/storage opencode/opencode.db amp/threads
    amp/history.jsonl goose/sessions
""")

IN_CACHE = _names(b"""
    huggingface/token huggingface/stored_tokens git/credential rbw

    mozilla google-chrome chromium BraveSoftware thunderbird

    deno/deno_history.txt
""")

IN_STATE = _names(b"""
    bash/history zsh/history python_history lesshst nvim/shada nvim/undo nvim/swap nvim/backup mcfly
    opencode/prompt-history.jsonl goose/logs
""")

# Variables that move credentials or histories elsewhere, each with what is secret below its value.
MOVED_BY = (
    (b"AWS_CONFIG_FILE", b""),
    (b"AWS_SHARED_CREDENTIALS_FILE", b""),
    (b"AWS_WEB_IDENTITY_TOKEN_FILE", b""),
    (b"AZURE_CONFIG_DIR", b""),
    (b"AZURE_FEDERATED_TOKEN_FILE", b""),
    (b"BITWARDENCLI_APPDATA_DIR", b""),
    (b"CARGO_HOME", b"/credentials"),
    (b"CARGO_HOME", b"/credentials.toml"),
    (b"CLOUDSDK_CONFIG", b""),
    (b"COMPOSER_HOME", b"/auth.json"),
    (b"DATABRICKS_CONFIG_FILE", b""),
    (b"DOCKER_CONFIG", b"/config.json"),
    (b"FLY_CONFIG_DIR", b"/config.yml"),
    (b"GH_CONFIG_DIR", b"/hosts.yml"),
    (b"GLAB_CONFIG_DIR", b""),
    (b"GNUPGHOME", b"/private-keys-v1.d"),
    (b"GOOGLE_APPLICATION_CREDENTIALS", b""),
    (b"HELM_CONFIG_HOME", b"/registry"),
    (b"HELM_CONFIG_HOME", b"/repositories.yaml"),
    (b"HELM_REGISTRY_CONFIG", b""),
    (b"HELM_REPOSITORY_CONFIG", b""),
    (b"HEX_HOME", b"/hex.config"),
    (b"HF_HOME", b"/stored_tokens"),
    (b"HF_HOME", b"/token"),
    (b"HF_TOKEN_PATH", b""),
    (b"JUPYTER_RUNTIME_DIR", b""),
    (b"KAGGLE_CONFIG_DIR", b"/kaggle.json"),
    (b"KUBECONFIG", b""),
    (b"MINIKUBE_HOME", b"/.minikube"),
    (b"MINIKUBE_HOME", b"/profiles"),
    (b"NETRC", b""),
    (b"OP_CONFIG_DIR", b""),
    (b"PASSWORD_STORE_DIR", b""),
    (b"PGPASSFILE", b""),
    (b"POETRY_CONFIG_DIR", b"/auth.toml"),
    (b"PULUMI_HOME", b"/credentials.json"),
    (b"RATTLER_AUTH_FILE", b""),
    (b"REGISTRY_AUTH_FILE", b""),
    (b"SOPS_AGE_KEY_FILE", b""),
    (b"UV_CREDENTIALS_DIR", b""),
    (b"XDG_RUNTIME_DIR", b"/containers/auth.json"),
    (b"HISTFILE", b""),
    (b"IPYTHONDIR", b"/profile_default/history.sqlite"),
    (b"LESSHISTFILE", b""),
    (b"MYSQL_HISTFILE", b""),
    (b"NODE_REPL_HISTORY", b""),
    (b"PSQL_HISTORY", b""),
    (b"PYTHON_HISTORY", b""),
    (b"REDISCLI_HISTFILE", b""),
    (b"SQLITE_HISTORY", b""),
    (b"ZDOTDIR", b"/.zhistory"),
    (b"ZDOTDIR", b"/.zsh_history"),
)

# Transcripts and prompts in each agent's directory. They are about all of the user's projects.
AGENT_HISTORIES = {
    "claude": _names(b"""
        projects history.jsonl file-history paste-cache plans todos debug session-env
        shell-snapshots backups tasks
    """),
    "codex": _names(b"""
        sessions archived_sessions history.jsonl log shell_snapshots session_index.jsonl memories
        state_5.sqlite state_5.sqlite-wal state_5.sqlite-shm logs_2.sqlite logs_2.sqlite-wal
        logs_2.sqlite-shm memories_1.sqlite memories_1.sqlite-wal memories_1.sqlite-shm
    """),
    "gemini": _names(b"tmp history"),
}

_HISTORY_MARKS = _names(
    b"hist hst session log shada viminfo atuin mcfly daemon undo swap backup recentf auto-save"
)


_LOGIN_WORDS = (b"credential", b"token", b"secret", b"auth", b"login", b"passw", b"history")
_DATA_ENDINGS = frozenset(b"json jsonl yaml yml toml ini conf cfg txt db sqlite".split())


def is_login_name(name: bytes) -> bool:
    """Of a file at the top of a tool's directory, where an unlisted tool may keep its login."""
    stem, dot, ending = name.lower().lstrip(b".").partition(b".")
    if name.startswith(b".env") or ending == b"key":
        return True
    is_data = not dot or ending in _DATA_ENDINGS
    return is_data and stem != b"authors" and any(word in stem for word in _LOGIN_WORDS)


def is_history(path: bytes) -> bool:
    """Of a path from these lists. Its program writes to it unasked, so it should look absent."""
    name = path.rpartition(b"/")[2].lower()
    return b"login" not in name and any(mark in name for mark in _HISTORY_MARKS)


# Settings that tools need, and that count as credentials only when they hold one of these marks.
MARKED_IN_HOME = (
    (b".npmrc", (b"_auth", b"_password")),
    (b".yarnrc.yml", (b"npmAuthToken", b"npmAuthIdent")),
)
