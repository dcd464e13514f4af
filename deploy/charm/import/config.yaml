options:
  invitations:
    type: secret
    description: |
      What `invite export=NAME` issued, for each import. The key `db-invite` makes the import `db`.
  config:
    type: string
    default: ""
    description: |
      TOML to add to what the charm writes, in the tables imports, importer, dns and limits.
      For example: imports.db.ports = [5432]
