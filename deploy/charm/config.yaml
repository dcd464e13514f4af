options:
  config:
    type: string
    default: ""
    description: |
      The gateway's TOML configuration. A bad one leaves the old one serving, and the unit blocked.
  files:
    type: secret
    description: |
      The files that `config` names. The key `public-invite` becomes the file `files/public.invite`.
  keys:
    type: secret
    description: |
      The keys of an existing gateway: `ca-pem`, `ca-key`, `keys-json`, each `signing-N-key`, and its
      access file as `access-toml`. Set it before `config` or with it, or the leader makes new keys.
