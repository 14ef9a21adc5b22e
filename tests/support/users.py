"""Tokens and raw calls for tests of who may do what."""

import grpc

import berth
from berth_api.v1.token_pb2 import CreateTokenRequest, RevokeTokenRequest


def token_call(client, request):
    return client._transport.call(type(request).__name__.removesuffix("Request"), request)


def make_token(mesh, user, name="test", **fields):
    return token_call(mesh.client(), CreateTokenRequest(user=user, name=name, **fields)).secret


def revoke_token(mesh, user, name="test"):
    token_call(mesh.client(), RevokeTokenRequest(user=user, name=name))


def client_with(mesh, token, **options):
    return berth.Client(mesh.address, token=token, **options)


def channel_to(address):
    return grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])


def bearer(token):
    return [("authorization", f"Bearer {token}")]
