// The audit log's search form, whose days are those of the browser's time zone.

const form = document.querySelector("form.filters");
const { since, until, zone } = form.elements;

zone.value = Intl.DateTimeFormat().resolvedOptions().timeZone;

for (const button of form.querySelectorAll("[data-days-ago]")) {
  button.addEventListener("click", () => {
    const day = new Date();
    day.setDate(day.getDate() - Number(button.dataset.daysAgo));
    const date = new Date(Date.UTC(day.getFullYear(), day.getMonth(), day.getDate()));
    since.value = until.value = date.toISOString().slice(0, 10);
    form.requestSubmit();
  });
}
