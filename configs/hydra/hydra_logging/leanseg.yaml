# What launchers and sweepers say, without the notes of every other library.
version: 1
disable_existing_loggers: false
handlers:
  console:
    class: logging.StreamHandler
    stream: ext://sys.stdout
root:
  level: WARNING
  handlers: [console]
loggers:
  hydra._internal.core_plugins:
    level: INFO
  hydra_plugins:
    level: INFO
