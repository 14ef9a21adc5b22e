# Not from Berth's image, whose health check can be turned off but not taken away.
FROM berth-base
COPY --from=berth /opt/berth /opt/berth
COPY jaeger.py /
STOPSIGNAL SIGINT
ENTRYPOINT ["/opt/berth/bin/python", "/jaeger.py"]
