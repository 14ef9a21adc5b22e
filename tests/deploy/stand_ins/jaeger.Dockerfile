FROM berth
COPY jaeger.py /
HEALTHCHECK NONE
STOPSIGNAL SIGINT
ENTRYPOINT ["python", "/jaeger.py"]
