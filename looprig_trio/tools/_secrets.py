"""Which files are taken to hold secrets, as regular expressions that a search's process can use."""

from ._tree import Secrets

_NAMES = [
    r"#?\.env([._ #-].*)?|env\.(local|prod|production|staging|dev|development)|.*\.env",
    r"\.envrc(\..*)?|\.flaskenv|\.dev\.vars(\..*)?|\.?mcp\.json|\.yarnrc\.yml|local\.settings\.json",
    r"id_(rsa|dsa|ecdsa|ed25519)([_-][^.]*)?|ssh_host_\w+_key|.*\.(key|p8|p12|pfx|ppk|jks|keystore|kdbx)",
    r"(?!(.*[._-])?(ca|cacert|certs?|certificate|chain|fullchain|bundle|pub|pubkey|public)[._-]).*\.pem",
    r"[._]netrc|\.(npmrc|pypirc|pgpass|my\.cnf|git-credentials|gitconfig|htpasswd|dockercfg|vault-token)",
    r"\.(s3cfg|boto|terraformrc|databrickscfg)|kubeconfig(\.ya?ml)?|.*\.(kubeconfig|tfstate|tfvars|tfvars\.json)",
    r"\.?(.*[._-])?(credentials|secrets?)(\.\w+)?\.(json|toml|ya?ml|ini|csv|txt)|\.?credentials|\.secrets?",
    r"(client_secret|service[_-]?account).*\.json|(auth|token|credentials\.tfrc)\.json",
]
_PATHS = [
    r"[^/]*\.git/((modules|worktrees)/.+/)?(config(\.worktree)?|FETCH_HEAD|logs/.+)",  # each may hold a remote's url
    r"\.ssh/(?!known_hosts).+|\.(aws|azure|gnupg|secrets)/.+|\.config/gcloud/.+",
    r"secrets/[^/.]+(\.txt)?|\.envs/\.[^/]+/[^/]+",
    r"\.docker/config\.json|\.kube/config|\.config/gh/hosts\.yml|\.m2/settings\.xml",
]
_BACKUP = r"(~|\.(bak|backup|old|orig|save))?"
_HARMLESS = r"example|sample|template|tmpl|tpl|dist|defaults|schema|pub"
_SAMPLE = rf"(?!.*[._-]({_HARMLESS})(\.(env|json|toml|ya?ml))?\Z|.*/(example|sample|template)\.env\Z)"
_NAME = "|".join(_NAMES)
_PATH = "|".join(_PATHS)

# Code that only names the header is no key: a line of the key has to follow, perhaps inside a string.
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY( BLOCK)?-----"
    r"([ \t]{0,80}([\r\n]|\\{1,4}[rn])\s{0,80}[\w+/]|[\Wrn]{0,100}[A-Za-z0-9+/]{32})"
)

SECRETS = Secrets(rf"(?is){_SAMPLE}.*/((?=[^/]*\Z)({_NAME})|{_PATH}){_BACKUP}\Z", _PRIVATE_KEY)
