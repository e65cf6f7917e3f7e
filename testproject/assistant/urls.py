from django.urls import path

from testproject.assistant import views

app_name = "assistant"
urlpatterns = [
    path("", views.ask, name="ask"),
    path("kettle/", views.buy_kettle, name="buy-kettle"),
    path("<uuid:pk>/", views.answer, name="answer"),
    path("<uuid:pk>/stop/", views.stop, name="stop"),
]
