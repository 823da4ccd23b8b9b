# Servers for Prometheus to scrape, where they do not push. It sees edits without a restart.
# A push gives the same series, so a server that does both counts twice.
# A server on Docker's host must listen beyond loopback: OPSCOPE_HOST=0.0.0.0.
#
# - targets: [host.docker.internal:9464]
#   labels: {job: chat}
[]
