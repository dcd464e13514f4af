//! The models that come and go beside the soak's own: one migrates back and forth, and one is removed.

use std::time::Duration;

use serde_json::Value;

use super::fleet::Fleet;
use crate::harness::*;

/// Each has one relation and one connection.
pub const SAAS: usize = 10;
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub struct Models {
    /// The gateways' other controller.
    next: Offerer,
    has_moved: bool,
    pub consumer: Consumer,
    relations: Vec<Relation>,
    routes: Routes,
    doomed_offer: Value,
    edits: u64,
}

impl Models {
    /// `routes` lead to both controllers.
    pub async fn start(prod: &Offerer, next: Offerer, folder: &Folder, routes: Routes) -> Self {
        prod.edit(|world| {
            world.add_offer("moving", "web");
            world.add_offer("doomed", "cache");
        });
        let consumer = Consumer::new(routes.clone(), RESTART_DELAY);
        let moving_offer = folder.grant("prod", "admin/moving.web", &[]).await;
        let relations = (0..SAAS).map(|_| consumer.consume(&moving_offer).unwrap().relate(Data::default()));
        let (relations, doomed_offer) =
            (relations.collect(), folder.grant("prod", "admin/doomed.cache", &[]).await);
        Self { next, has_moved: false, consumer, relations, routes, doomed_offer, edits: 0 }
    }
}

impl Fleet {
    /// Where the moving model is, and the other controller.
    fn homes(&self) -> (&Offerer, &Offerer) {
        let (prod, next) = (&self.offerer, &self.models.next);
        if self.models.has_moved { (next, prod) } else { (prod, next) }
    }

    /// As `juju migrate` does: the target has the model before the source gives it up.
    pub fn migrate_model(&mut self) {
        let (from, to) = self.homes();
        let world = from.world();
        let model = world.models.into_iter().find(|model| model.name == "moving").unwrap();
        let offer = world.offers.into_iter().find(|offer| offer.name == "web").unwrap();
        to.edit(|world| {
            world.models.retain(|old| old.uuid != model.uuid);
            world.offers.retain(|old| old.uuid != offer.uuid);
            world.models.push(model.clone());
            world.offers.push(offer);
        });
        let addresses = to.addresses().iter().map(ToString::to_string).collect();
        let target = Redirect { controller_uuid: to.uuid().into(), addresses, ca_pem: to.ca_pem().into() };
        from.edit(|world| {
            world.models.iter_mut().find(|old| old.uuid == model.uuid).unwrap().migrated_to = Some(target);
        });
        self.models.has_moved ^= true;
    }

    /// Returns once the moving model's relations have carried a change each way, wherever it is.
    pub async fn converge_moving_model(&mut self) {
        self.models.edits += 1;
        let (home, word) = (self.homes().0, self.models.edits.to_string());
        home.edit_offer("web", |offer| offer.data.set("word", &word));
        self.models.relations.iter().for_each(|relation| relation.edit(|data| data.set("word", &word)));
        let is_level = |relation: &Relation| {
            let has_word = |data: &Data| data.get("word") == Some(&word);
            has_word(&relation.view().data)
                && home.history().relations.get(relation.token()).is_some_and(|joined| has_word(&joined.data))
        };
        self.await_that("the moving model's data", || self.models.relations.iter().all(is_level)).await;
    }

    /// Its consumer must come to hear that from the controller, and take nothing else for the end of a SAAS.
    pub async fn remove_model(&self) {
        self.offerer.edit(|world| drop(world.add_model("doomed")));
        let consumer = Consumer::new(self.models.routes.clone(), RESTART_DELAY);
        let all: Vec<_> = (0..SAAS).map(|_| consumer.consume(&self.models.doomed_offer).unwrap()).collect();
        let relations: Vec<_> = all.iter().map(|saas| saas.relate(Data::default())).collect();
        self.await_that("the doomed relations", || relations.iter().all(|it| it.view().joins > 0)).await;

        self.offerer.edit(|world| world.models.retain(|model| model.name != "doomed"));
        let knows =
            |saas: &Saas| matches!(saas.status(), SaasStatus::Error(it) if it.code == "model not found");
        self.await_that("the news of the removal", || all.iter().all(knows)).await;
        assert_unharmed(&consumer);
    }
}
