# Brings otel-opscope into a server's image that lacks it. Put in the image that you built from
# collector/attach.Dockerfile, and the folder that this prints in the server's image:
#   python3 -c 'import site; print(site.getsitepackages()[0])'
# The container's `args` must be the server's whole command, since ours replaces its entry point.
# If one of the server's libraries is too old for us, that is logged and the startup probe fails.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  template:
    spec:
      initContainers:
        - name: opscope
          image: registry.example.com/opscope:python3.12
          command: [cp, -R, /packages/., /opscope]
          volumeMounts:
            - {name: opscope, mountPath: /opscope}
      containers:
        - name: server
          command: [python3, -m, otel_opscope, run, --host, 0.0.0.0, --port, "9464", --]
          volumeMounts:
            - {name: opscope, mountPath: /opscope, readOnly: true}
            # This puts /opscope last on Python's path. PYTHONPATH would put it first, and our
            # libraries would replace the server's.
            - name: opscope
              subPath: opscope.pth
              mountPath: /usr/local/lib/python3.12/site-packages/opscope.pth
              readOnly: true
      volumes:
        - name: opscope
          emptyDir: {}
