from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("servers", "0005_on_demand"),
    ]

    operations = [
        migrations.AddField(
            model_name="profile",
            name="system_prompt",
            field=models.TextField(
                blank=True,
                help_text="For the panel's chats, unless one has its own. Requests to the API are left as they are.",
                max_length=100000,
            ),
        ),
    ]
