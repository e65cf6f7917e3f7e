import uuid

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models


class Member(AbstractBaseUser):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)

    USERNAME_FIELD = "email"
    is_staff = True

    def has_perm(self, permission, obj=None):
        return permission == "django_durable.view_run"

    def has_module_perms(self, label):
        return True
